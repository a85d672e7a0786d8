package e2e

import (
	"testing"

	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
)

// onEachSpanner runs a test on the emulator, and on the fake behind Spanner's gRPC
// API. There the servers run as in production: they follow the stream, and have
// four transactions in flight. emulated returns the emulator's database and flags.
func onEachSpanner(t *testing.T, emulated func(*testing.T) (string, []string), run func(t *testing.T, database string, flags ...string)) {
	t.Run("emulator", func(t *testing.T) {
		database, flags := emulated(t)
		run(t, database, flags...)
	})
	t.Run("fake", func(t *testing.T) {
		fake := fakeserver.Start(t)
		t.Setenv("SPANNER_EMULATOR_HOST", fake.Host)
		database, _ := fake.NewDatabase(t)
		run(t, database, "--spanner-endpoint="+fake.Host, "--spanner-omni", "--spanner-plain-text")
	})
}
