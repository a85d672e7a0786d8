package deploy

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/schema"
)

const files = "../../deploy/"

func TestTerraformGrantsWhatTheErrorMessageAdvises(t *testing.T) {
	permissionsIn := func(path, pattern string) []string {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		return slices.Sorted(slices.Values(regexp.MustCompile(`spanner\.\w+\.\w+`).FindAllString(regexp.MustCompile(pattern).FindString(string(text)), -1)))
	}
	advised := permissionsIn("../../internal/spannerdb/explain.go", `(?s)serverPermissions = .*?"\n`)
	require.NotEmpty(t, advised)
	require.Equal(t, advised, permissionsIn(files+"terraform/main.tf", `permissions = concat\(\[[^\]]*`))
}

func TestTerraformAppliesOurSchema(t *testing.T) {
	text, err := os.ReadFile(files + "terraform/schema.json")
	require.NoError(t, err)
	var shipped struct{ Statements []string }
	require.NoError(t, json.Unmarshal(text, &shipped))
	require.Equal(t, schema.Statements(), shipped.Statements, "run: spannerstore init --print -o json >deploy/terraform/schema.json")
}
