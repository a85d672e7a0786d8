// Command local-cluster is `make run`: an apiserver on the Spanner emulator,
// until Ctrl-C. Arguments after -- go to the apiserver.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

const banner = `
kube-apiserver is ready at %s. In another terminal, try:

    kubectl --kubeconfig %s get namespaces

Database: %s, with SPANNER_EMULATOR_HOST=%s
Log:      %s

The emulator keeps nothing on disk: every object is lost when it stops.
Press Ctrl-C to stop.
`

func main() {
	binary := flag.String("apiserver", "bin/kube-apiserver", "the kube-apiserver to run")
	dir := flag.String("dir", ".run", "the directory for credentials, the kubeconfig and the log")
	flag.Parse()
	if err := run(*binary, *dir, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(binary, dir string, flags []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()

	fmt.Println("Starting the Spanner emulator and kube-apiserver...")
	cluster, err := local.StartCluster(ctx, binary, dir, flags...)
	if err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
	server := cluster.APIServer
	fmt.Printf(banner, server.RESTConfig().Host, cluster.Kubeconfig, local.Database, server.EmulatorHost, server.LogPath)

	select {
	case <-ctx.Done():
		fmt.Println("\nStopping...")
	case <-cluster.Process.Exited():
	}
	return cluster.Stop()
}
