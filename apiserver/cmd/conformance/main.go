// Command conformance is `make conformance`: it runs upstream's conformance
// specs that need no kubelet against an apiserver on the Spanner emulator.
// Arguments after -- go to upstream's test binary.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

func main() {
	bin := flag.String("bin", "bin", "the directory of kube-apiserver, kube-controller-manager and e2e.test")
	dir := flag.String("dir", filepath.Join(".run", "conformance"), "the directory for credentials, logs and the JUnit report")
	flag.Parse()
	if err := run(*bin, *dir, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(bin, dir string, testFlags []string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	if _, err := exec.LookPath("kubectl"); err != nil {
		return fmt.Errorf("some specs run kubectl: %w", err)
	}

	// One spec waits for a continue token to expire.
	cluster, err := local.StartCluster(ctx, filepath.Join(bin, "kube-apiserver"), dir, "--etcd-compaction-interval=15s")
	if err != nil {
		return err
	}
	// This also reports a panic of the watch cache's consistency checker.
	defer func() { err = errors.Join(err, cluster.Stop()) }()

	credentials := cluster.APIServer.Credentials
	controllers, err := local.StartProcess(exec.CommandContext(ctx, filepath.Join(bin, "kube-controller-manager"),
		"--kubeconfig="+cluster.Kubeconfig,
		"--root-ca-file="+credentials.CertFile,
		"--service-account-private-key-file="+credentials.ServiceAccountKeyFile,
		"--secure-port=0",
		"--leader-elect=false",
	), filepath.Join(dir, "kube-controller-manager.log"))
	if err != nil {
		return err
	}
	defer controllers.Kill()

	specs := exec.CommandContext(ctx, filepath.Join(bin, "e2e.test"), append([]string{
		"--kubeconfig=" + cluster.Kubeconfig,
		"--report-dir=" + dir,
		"--provider=skeleton",
		// There are no nodes to wait for.
		"--num-nodes=1", "--allowed-not-ready-nodes=-1", "--minStartupPods=-1",
		"--ginkgo.focus=" + focus,
		"--ginkgo.skip=" + skip,
		"--ginkgo.fail-on-empty",
		"--ginkgo.silence-skips",
	}, testFlags...)...)
	specs.Stdout, specs.Stderr = os.Stdout, os.Stderr
	if err := specs.Run(); err != nil {
		return fmt.Errorf("conformance failed, with logs in %s: %w", dir, err)
	}
	return nil
}
