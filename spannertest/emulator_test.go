package spannertest

import (
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

func TestStartPrefersTheNamedEmulator(t *testing.T) {
	t.Setenv(hostVariable, "127.0.0.1:1")
	emulator, err := Start(t.Context())
	require.NoError(t, err)
	defer emulator.Stop()
	require.Equal(t, "127.0.0.1:1", emulator.Host)
}

func TestMissingEmulatorIsAnErrorWithTheInstallCommand(t *testing.T) {
	t.Setenv(hostVariable, "")
	t.Setenv(programVariable, "")
	t.Setenv("PATH", t.TempDir())
	_, err := Start(t.Context())
	require.ErrorContains(t, err, "gcloud components install cloud-spanner-emulator")
}

func TestEmulatorThatExitsIsReportedWithItsOutput(t *testing.T) {
	_, err := Launch(t.Context(), "--no_such_flag")
	require.ErrorContains(t, err, "no_such_flag")
}

func TestTestsEndWhenTheirEmulatorCrashes(t *testing.T) {
	t.Setenv(hostVariable, "")
	_, err := runOnEmulator(func() int {
		emulator, _ := launched.Load(os.Getenv(hostVariable))
		assert.NoError(t, emulator.(*Emulator).command.Process.Kill())
		<-t.Context().Done()
		return 0
	})
	require.ErrorContains(t, err, "the Spanner emulator ended during the tests (signal: killed)")
}

func TestStopFreesThePort(t *testing.T) {
	emulator, err := Launch(t.Context())
	require.NoError(t, err)
	emulator.Stop()
	listener, err := net.Listen("tcp", emulator.Host)
	require.NoError(t, err)
	require.NoError(t, listener.Close())
}

func TestOnlyOurOwnEmulatorKeepsUnusedDatabases(t *testing.T) {
	emulator, err := Launch(t.Context())
	require.NoError(t, err)
	defer emulator.Stop()
	var names, dropped []spannerdb.Name
	for i := range unusedKept + 2 {
		name := spannerdb.Name{Database: fmt.Sprint("test-", i)}
		names = append(names, name)
		dropped = append(dropped, toDrop(emulator.Host, name)...)
	}
	require.Equal(t, names[:2], dropped)

	emulator.Stop()
	for _, host := range []string{emulator.Host, "another's", ""} {
		require.Equal(t, names[5:6], toDrop(host, names[5]))
	}
}
