package spannerdb

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/schema"
)

const credentialsFix = "run `gcloud auth application-default login`, or point GOOGLE_APPLICATION_CREDENTIALS " +
	"at a credentials file, or set SPANNER_EMULATOR_HOST to use the emulator"

// serverPermissions are all that a server needs. The only predefined role that
// has them, databaseUser, can also drop the tables.
const serverPermissions = "spanner.databases.read,spanner.databases.select,spanner.databases.write," +
	"spanner.databases.beginReadOnlyTransaction,spanner.databases.beginOrRollbackReadWriteTransaction," +
	"spanner.sessions.create,spanner.sessions.get,spanner.sessions.delete"

var permissionName = regexp.MustCompile(`spanner\.(databases|sessions)\.\w+`)

func findCredentials() error {
	if _, err := credentials.DetectDefault(&credentials.DetectOptions{Scopes: []string{spanner.Scope}}); err != nil {
		return &diagnosis.Error{Cause: "no usable Google credentials", Fix: credentialsFix, Evidence: err}
	}
	return nil
}

// Explain adds the cause and the fix to an error met while opening a database.
func Explain(name Name, err error) error {
	if _, explained := errors.AsType[*diagnosis.Error](err); explained || err == nil {
		return err
	}
	found := &diagnosis.Error{Evidence: err}
	switch code := spanner.ErrCode(err); {
	case code == codes.NotFound:
		found.Cause, found.Fix = explainAbsence(name)
	case code == codes.PermissionDenied:
		found.Cause, found.Fix = explainDenial(name, err)
	case code == codes.Unauthenticated && name.Connection.Omni:
		found.Cause, found.Fix = "the deployment of Spanner Omni wants a sign-in", "give a client certificate with --spanner-cert-file and --spanner-key-file"
	case code == codes.Unauthenticated:
		found.Cause, found.Fix = "the Google credentials were rejected", credentialsFix
	case code == codes.Unavailable, code == codes.DeadlineExceeded, errors.Is(err, context.DeadlineExceeded):
		found.Cause, found.Fix = explainSilence(name)
	default:
		return fmt.Errorf("opening %s: %w", name, err)
	}
	return found
}

func explainAbsence(name Name) (cause, fix string) {
	cause = fmt.Sprintf("database %s does not exist", name)
	switch {
	case OnEmulator():
		return cause + " on the emulator", fmt.Sprintf("start with --spanner-create-schema, or run `spannerstore init --database %s`", name)
	case name.Connection.Omni:
		return cause, fmt.Sprintf("check the name, whose instance on Spanner Omni is \"default\", or run `spanner databases create %s`", name.Database)
	default:
		return cause, fmt.Sprintf("check the name, or run `gcloud spanner databases create %s %s`", name.Database, name.gcloudFlags())
	}
}

// explainDenial goes by the message, as one code stands for all these causes.
func explainDenial(name Name, err error) (cause, fix string) {
	message := err.Error()
	switch {
	case strings.Contains(message, "insufficient authentication scopes"), strings.Contains(message, "ACCESS_TOKEN_SCOPE_INSUFFICIENT"):
		return "the credentials have no access scope for Spanner, which no role makes up for",
			"stop the VM and run `gcloud compute instances set-service-account VM --service-account=ACCOUNT --scopes=cloud-platform`, " +
				"or give the node pool that scope"
	case errors.Is(err, schema.ErrDDL):
		return "permission denied to change the schema of " + name.String(),
			"run `spannerstore init` as an administrator who has roles/spanner.databaseUser, and start servers without --spanner-create-schema"
	}
	cause = "permission denied on " + name.String()
	if missing := permissionName.FindString(message); missing != "" {
		cause += ", for want of " + missing
	}
	return cause, fmt.Sprintf("run `gcloud iam roles create spannerstoreServer --project=%[1]s --permissions=%[2]s`, then "+
		"`gcloud spanner databases add-iam-policy-binding %[3]s %[4]s --member=IDENTITY --role=projects/%[1]s/roles/spannerstoreServer`; "+
		"roles/spanner.databaseReader is enough for commands that only read, and roles/spanner.databaseUser is too much for a server",
		name.Project, serverPermissions, name.Database, name.gcloudFlags())
}

func explainSilence(name Name) (cause, fix string) {
	switch via := name.Connection; {
	case via.Omni:
		return "no answer from Spanner Omni at " + via.String(), "check the route, and that the TLS files or --spanner-plain-text match the deployment"
	case OnEmulator() && via.Endpoint == "":
		return "no answer from the Spanner emulator at " + via.String(), "start it, or correct SPANNER_EMULATOR_HOST"
	default:
		return "no answer from Spanner for " + name.String(), "check the route to " + via.String()
	}
}

func (n Name) gcloudFlags() string { return "--instance=" + n.Instance + " --project=" + n.Project }
