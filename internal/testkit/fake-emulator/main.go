// Command fake-emulator serves the fake Spanner in place of Google's emulator, for a machine that has none.
// It takes those flags of the emulator that the tests use. As a process of its own, it adds
// nothing to the memory and the goroutines that tests count.
package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
)

func main() {
	var emulation fakeserver.Emulation
	address := flag.String("host_port", "127.0.0.1:9010", "the address to listen on")
	flag.BoolVar(&emulation.AbortCommits, "enable_fault_injection", false, "abort some commits")
	flag.DurationVar(&emulation.ReshapeInterval, "change_stream_churning_interval", 0, "how often partitions split or merge; 0 is never")
	flag.Duration("change_stream_churn_thread_sleep_interval", 0, "has no effect")
	flag.Int("override_change_stream_partition_token_alive_seconds", 0, "has no effect")
	flag.Parse()

	listener, err := net.Listen("tcp", *address)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	fakeserver.Emulate(ctx, listener, emulation)
}
