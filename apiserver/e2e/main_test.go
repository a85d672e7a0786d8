// Package e2e tests bin/kube-apiserver as its users meet it: real processes on
// the Spanner emulator, driven through client-go.
package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

// checkout is the root of the repository.
var checkout = filepath.Join("..", "..")

// credentials are shared by every server, so that a client can outlive one.
var credentials *local.Credentials

func TestMain(m *testing.M) {
	code, err := runTests(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func runTests(m *testing.M) (int, error) {
	if output, err := exec.CommandContext(context.Background(), "make", "-C", checkout, "bin/kube-apiserver").CombinedOutput(); err != nil {
		return 0, fmt.Errorf("building kube-apiserver: %w\n%s", err, output)
	}
	dir, err := os.MkdirTemp("", "e2e-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	// Killed servers cannot remove their sockets.
	if err := os.Setenv("TMPDIR", dir); err != nil {
		return 0, err
	}
	if credentials, err = local.NewCredentials(dir); err != nil {
		return 0, err
	}
	return spannertest.Run(m), nil
}
