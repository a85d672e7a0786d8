package replica

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/pemfile"
	"github.com/spannerstore/spannerstore/internal/testkit"
)

func TestFilesAreLoadedOnlyWhenTheyChangeAndCanBeUsed(t *testing.T) {
	path, loads := filepath.Join(t.TempDir(), "file"), 0
	write := func(text string) { require.NoError(t, os.WriteFile(path, []byte(text), 0o600)) }
	write("first")
	file, err := newReloaded(func() (string, error) {
		loads++
		text, err := os.ReadFile(path)
		if len(text) == 0 {
			return "", errors.Join(err, errors.New("it is empty"))
		}
		return string(text), nil
	}, path)
	require.NoError(t, err)
	require.Equal(t, "first", file.current())
	require.Equal(t, 1, loads)

	write("")
	require.Equal(t, "first", file.current())
	require.NoError(t, os.Remove(path))
	require.Equal(t, "first", file.current())
	write("second")
	require.Equal(t, "second", file.current())
}

func TestANewListOfRevocationsIsAppliedTwice(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		flags := &TLS{revoked: &reloaded[pemfile.Revoked]{value: pemfile.Revoked{{}: true}}}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		applied := 0
		flags.disconnectRevoked(ctx, func(func(tls.ConnectionState) error) { applied++ })
		require.Equal(t, 2, applied)
	})
}
