package schema

import (
	"context"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"
)

// Apply creates whatever the database lacks of the schema. DDL batches are not
// atomic, and others may be applying it too, so each attempt looks again first.
// A complete schema needs no DDL rights.
func Apply(ctx context.Context, client *spanner.Client, admin *database.DatabaseAdminClient) error {
	// Spanner allows five admin calls a second in a project.
	backoff := wait.Backoff{Duration: 200 * time.Millisecond, Factor: 1.5, Jitter: 1, Cap: 5 * time.Second, Steps: 10}
	var refusal error
	err := backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		state, err := Inspect(ctx, client)
		if err != nil {
			return false, err
		}
		if state.Version > Version || len(state.Missing) == 0 {
			return true, state.Problem(client.DatabaseName())
		}
		missing := slices.DeleteFunc(Statements(), func(statement string) bool {
			return !slices.Contains(state.Missing, created(statement))
		})
		refusal = Update(ctx, admin, client.DatabaseName(), missing)
		switch status.Code(refusal) {
		case codes.OK:
			return true, Check(ctx, client)
		case codes.FailedPrecondition, codes.AlreadyExists, codes.Aborted, codes.ResourceExhausted:
			return false, nil
		default:
			return false, refusal
		}
	})
	if wait.Interrupted(err) && refusal != nil {
		return fmt.Errorf("%w; Spanner's last answer to the DDL was: %w", err, refusal)
	}
	return err
}

// Update applies DDL, and waits for it.
func Update(ctx context.Context, admin *database.DatabaseAdminClient, name string, statements []string) error {
	operation, err := admin.UpdateDatabaseDdl(ctx, &databasepb.UpdateDatabaseDdlRequest{Database: name, Statements: statements})
	if err == nil {
		err = operation.Wait(ctx)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDDL, err)
	}
	return nil
}
