package replica

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestServeTakesOverOnlyADeadSocket(t *testing.T) {
	t.Chdir(t.TempDir()) // A socket's path must be short.
	listen := func() ([]listener, error) { return new(Config).listen(t.Context(), "", []string{"unix://etcd.sock"}) }
	first, err := listen()
	require.NoError(t, err)
	_, err = listen()
	require.ErrorContains(t, err, "in use")

	first[0].Listener.(*net.UnixListener).SetUnlinkOnClose(false)
	closeAll(first)
	require.FileExists(t, "etcd.sock")
	second, err := listen()
	require.NoError(t, err)
	closeAll(second)

	require.NoError(t, os.WriteFile("etcd.sock", nil, 0o600))
	_, err = listen()
	require.ErrorContains(t, err, "in use")
	require.FileExists(t, "etcd.sock")
}
