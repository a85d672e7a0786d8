// Command local-cluster is `make run`, an apiserver on the Spanner emulator, and with -nodes it is
// `make cluster`, which adds controllers, a scheduler and fake nodes. Both run until Ctrl-C.
// Without an emulator they use the tests' fake. Arguments after -- go to the apiserver.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

const (
	aloneBanner = `
kube-apiserver is ready. In another terminal, try:

    export KUBECONFIG=%s
    kubectl run hello --image=hello
    kubectl get pods

There are no controllers, no scheduler and no nodes. So a pod stays Pending, a Deployment
makes no pods, and a deleted namespace stays Terminating. "make cluster" adds them.
`
	clusterBanner = `
The cluster is ready. In another terminal, try:

    export KUBECONFIG=%s
    kubectl create deployment web --image=web:1 --replicas=50
    kubectl set image deployment/web web=web:2
    kubectl rollout status deployment/web

Its nodes are fake. Pods are scheduled and report Running, but no container runs,
so logs, exec, port-forward and webhooks behind a Service do not work.
`
	fakeBanner = `
No Spanner emulator was found, so this runs on the fake Spanner of the project's own tests.
Its memory grows with every write. To get the emulator:

    gcloud components install cloud-spanner-emulator
`
	commonBanner = `
To use the spannerstore command on this database:

    export SPANNERSTORE_DATABASE=%s SPANNER_EMULATOR_HOST=%s
    make bin/spannerstore && bin/spannerstore status

Server: %s
Logs:   %s

Nothing is kept on disk: every object is lost when it stops.
Press Ctrl-C to stop.
`
)

func main() {
	binary := flag.String("apiserver", "bin/kube-apiserver", "the kube-apiserver to run; the other binaries are beside it")
	dir := flag.String("dir", ".run", "the directory for credentials, the kubeconfig and the logs")
	nodes := flag.Int("nodes", 0, "also run kube-controller-manager, kube-scheduler and so many fake nodes")
	flag.Parse()
	if err := run(*binary, *dir, *nodes, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(binary, dir string, nodes int, flags []string) (err error) {
	if nodes < 0 || nodes > local.MaxNodes {
		return fmt.Errorf("the number of nodes must be from 0 to %d", local.MaxNodes)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	banner := clusterBanner
	if nodes == 0 {
		// That plugin refuses a pod until a controller has made its namespace's service account.
		banner, flags = aloneBanner, append(flags, "--disable-admission-plugins=ServiceAccount")
	}

	fmt.Println("Starting the database and kube-apiserver...")
	cluster, err := local.StartCluster(ctx, binary, dir, flags...)
	if errors.Is(err, spannertest.ErrNoEmulator) {
		banner += fakeBanner
		cluster, err = local.StartClusterOnFake(ctx, binary, dir, flags...)
	}
	if err != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
	defer func() { err = errors.Join(err, cluster.Stop()) }()
	server, components := &cluster.APIServer, local.NewComponents(ctx)
	defer components.Kill()
	if nodes > 0 {
		fmt.Printf("Starting kube-controller-manager, kube-scheduler and %d fake nodes...\n", nodes)
		if err := components.StartAll(server, nodes); err != nil {
			return err
		}
	}
	fmt.Printf(banner+commonBanner, cluster.Kubeconfig, local.Database, server.EmulatorHost, server.RESTConfig().Host, dir)

	select {
	case <-cluster.Process.Exited():
		return nil // Stop reports it.
	case <-components.Lost.Done():
		if ctx.Err() == nil {
			return context.Cause(components.Lost)
		}
		fmt.Println("\nStopping...")
		return nil
	}
}
