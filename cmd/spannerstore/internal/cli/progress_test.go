package cli

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit"
)

func TestProgressLinesGiveTheTimeLeft(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		var lines strings.Builder
		display := newProgress(&lines)
		display.Begin("writing", 1000)
		time.Sleep(10 * time.Second)
		display.Advance(100)
		display.Advance(901)
		display.End()
		require.Equal(t, "writing: 100 of 1000, about 1m30s left\nwriting: 1001 of 1001\n", lines.String())
	})
}

func TestProgressLinesNameAWaitAsItBegins(t *testing.T) {
	var lines strings.Builder
	display := newProgress(&lines)
	display.Begin("listening", -1)
	require.Equal(t, "listening\n", lines.String())
	display.End()
	require.Equal(t, "listening\n", lines.String())
}
