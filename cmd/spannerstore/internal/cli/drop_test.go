package cli

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDropAsksFirst(t *testing.T) {
	o, _ := newCluster(t)
	o.fails("[prefix tenant] is required", "drop", "--yes")
	o.fails("nothing was deleted", "drop", "--prefix", "/registry")
	o.input = "y\n"
	stdout, stderr, err := o.try("drop", "--prefix", "/registry", "--quiet-for", "0s")
	require.NoError(t, err)
	require.Contains(t, stderr, "Delete all 9 objects")
	require.Contains(t, stdout, "Dropped 9 objects")
	clusters := parse[statusReport](t, o.run("status", "--prefix", "/registry2", "-o", "json")).Data.Clusters
	require.Len(t, clusters, 1)
	require.EqualValues(t, 1, clusters[0].Objects)
}
