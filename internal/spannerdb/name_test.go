package spannerdb

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestNamesAsPeoplePasteThem(t *testing.T) {
	const clean = "projects/example.com:my-project/instances/main/databases/k8s_state"
	for _, pasted := range []string{
		clean, "  " + clean + "\t", clean + "\r\n", clean + "/", "/" + clean, "//spanner.googleapis.com/" + clean,
		"\u00a0//spanner.googleapis.com/" + clean + "/ ",
	} {
		name, err := ParseName(pasted)
		require.NoError(t, err, "%q", pasted)
		require.Equal(t, clean, name.String())
	}
}

func TestMalformedNamesAreRefusedWithTheForm(t *testing.T) {
	for _, malformed := range []string{
		"", "k8s", "projects/p/instances/i", "projects/p/instances//databases/d", "projects/p/instances/i/databases/d/tables/t",
		"projects/p/instances/i/databases/a b", "projects/p/instances/i/databases/d`",
	} {
		_, err := ParseName(malformed)
		require.ErrorContains(t, err, "projects/PROJECT/instances/INSTANCE/databases/DATABASE", "%q", malformed)
	}
}

func TestMissingCredentialsNameTheFix(t *testing.T) {
	// Naming a file ends the search before it reaches the metadata server.
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", filepath.Join(t.TempDir(), "missing.json"))
	err := findCredentials()
	require.ErrorContains(t, err, "gcloud auth application-default login")
	require.ErrorContains(t, err, "missing.json")
}
