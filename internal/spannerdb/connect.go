// Package spannerdb implements table.Client on Cloud Spanner and its emulator.
package spannerdb

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/spanner"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

// StartTimeout is how long start-up waits for Spanner's first answer. The client
// retries an unreachable service for an hour, which would look like a hang.
const StartTimeout = 20 * time.Second

// Client is a connection to one database.
type Client struct {
	// Spanner is the underlying client, for queries outside table.Client.
	Spanner *spanner.Client
}

var _ table.Client = (*Client)(nil)

// OnEmulator reports whether Spanner clients in this process talk to the emulator.
func OnEmulator() bool { return os.Getenv("SPANNER_EMULATOR_HOST") != "" }

// Connect returns a client of a database whose schema this code can serve.
func Connect(ctx context.Context, name Name, options ...option.ClientOption) (*Client, error) {
	client, err := Dial(ctx, name, options...)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	if err := schema.Check(ctx, client.Spanner); err != nil {
		client.Close()
		return nil, Explain(name, err)
	}
	return client, nil
}

// Dial returns a client without looking at the database.
func Dial(ctx context.Context, name Name, options ...option.ClientOption) (*Client, error) {
	if OnEmulator() {
		options = append([]option.ClientOption{
			option.WithGRPCDialOption(grpc.WithChainStreamInterceptor(distinctResumeTokens)),
		}, options...)
	} else if len(options) == 0 {
		if err := findCredentials(); err != nil {
			return nil, err
		}
	}
	// The client keeps this context to refresh credentials with. Its own metrics
	// would need another IAM role, and ours cover the same ground.
	client, err := spanner.NewClientWithConfig(context.WithoutCancel(ctx), name.String(),
		spanner.ClientConfig{DisableNativeMetrics: true, UserAgent: "spannerstore"}, options...)
	if err != nil {
		return nil, Explain(name, err)
	}
	return &Client{Spanner: client}, nil
}

// Close releases the connections.
func (c *Client) Close() { c.Spanner.Close() }

const credentialsFix = "run `gcloud auth application-default login`, or point GOOGLE_APPLICATION_CREDENTIALS " +
	"at a credentials file, or set SPANNER_EMULATOR_HOST to use the emulator"

func findCredentials() error {
	if _, err := credentials.DetectDefault(&credentials.DetectOptions{Scopes: []string{spanner.Scope}}); err != nil {
		return fmt.Errorf("no usable Google credentials: %s (%w)", credentialsFix, err)
	}
	return nil
}

// Explain adds the cause and the fix to an error met while opening a database.
func Explain(name Name, err error) error {
	code := spanner.ErrCode(err)
	switch {
	case err == nil, errors.Is(err, schema.ErrUnusable):
		return err
	case code == codes.NotFound && OnEmulator():
		return fmt.Errorf("database %s does not exist on the emulator: start with --spanner-create-schema, "+
			"or run `spannerstore init --database %s` (%w)", name, name, err)
	case code == codes.NotFound:
		return fmt.Errorf("database %s does not exist: check the name, or run "+
			"`gcloud spanner databases create %s --instance=%s --project=%s` (%w)", name, name.Database, name.Instance, name.Project, err)
	case code == codes.PermissionDenied:
		return fmt.Errorf("permission denied on %s: grant this identity roles/spanner.databaseUser with "+
			"`gcloud spanner databases add-iam-policy-binding` (%w)", name, err)
	case code == codes.Unauthenticated:
		return fmt.Errorf("the Google credentials were rejected: %s (%w)", credentialsFix, err)
	case code == codes.Unavailable, code == codes.DeadlineExceeded, errors.Is(err, context.DeadlineExceeded):
		if OnEmulator() {
			return fmt.Errorf("no answer from the Spanner emulator at %s: start it, or correct SPANNER_EMULATOR_HOST (%w)",
				os.Getenv("SPANNER_EMULATOR_HOST"), err)
		}
		return fmt.Errorf("no answer from Spanner for %s: check the route to spanner.googleapis.com:443 (%w)", name, err)
	default:
		return fmt.Errorf("opening %s: %w", name, err)
	}
}
