package spannerdb

import (
	"context"
	"errors"
	"fmt"

	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/schema"
)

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
	case code == codes.NotFound && name.Connection.Omni:
		return fmt.Errorf("database %s does not exist: check the name, which on Spanner Omni starts with projects/default/instances/default, "+
			"or run `spanner databases create %s` (%w)", name, name.Database, err)
	case code == codes.NotFound:
		return fmt.Errorf("database %s does not exist: check the name, or run "+
			"`gcloud spanner databases create %s --instance=%s --project=%s` (%w)", name, name.Database, name.Instance, name.Project, err)
	case code == codes.PermissionDenied:
		return fmt.Errorf("permission denied on %s: grant this identity roles/spanner.databaseUser with "+
			"`gcloud spanner databases add-iam-policy-binding` (%w)", name, err)
	case code == codes.Unauthenticated:
		return fmt.Errorf("the Google credentials were rejected: %s (%w)", credentialsFix, err)
	case code == codes.Unavailable, code == codes.DeadlineExceeded, errors.Is(err, context.DeadlineExceeded):
		return explainSilence(name, err)
	default:
		return fmt.Errorf("opening %s: %w", name, err)
	}
}

func explainSilence(name Name, err error) error {
	switch via := name.Connection; {
	case via.Omni:
		return fmt.Errorf("no answer from Spanner Omni at %s: check the route, and that the TLS files or --spanner-plain-text "+
			"match the deployment (%w)", via, err)
	case OnEmulator() && via.Endpoint == "":
		return fmt.Errorf("no answer from the Spanner emulator at %s: start it, or correct SPANNER_EMULATOR_HOST (%w)", via, err)
	default:
		return fmt.Errorf("no answer from Spanner for %s: check the route to %s (%w)", name, via, err)
	}
}
