//go:build compatibility || migration

package e2e

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

func stockBinary(version, name string) string {
	return filepath.Join(checkout, "bin", "stock", "kubernetes-"+version, "bin", name)
}

// replica is a process of `spannerstore serve`.
type replica struct {
	local.Endpoint
	process *local.Process
}

func (r *replica) start(t *testing.T) {
	var err error
	r.process, err = r.Start(t.Context())
	require.NoError(t, err)
}
