// Command conformance is `make conformance` and `make conformance-nodes`: it runs upstream's
// conformance specs against an apiserver on the Spanner emulator.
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
	"strconv"
	"syscall"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

const fakeNodes = 3

type settings struct {
	bin, dir, specs string
	onEtcd          bool
	processes       int
}

func main() {
	var s settings
	flag.StringVar(&s.bin, "bin", "bin", "the directory of kube-apiserver, e2e.test and the other binaries")
	flag.StringVar(&s.dir, "dir", filepath.Join(".run", "conformance"), "the directory for credentials, logs, the JUnit report and "+passedFile)
	flag.StringVar(&s.specs, "specs", quickSpecs, "which to run: "+quickSpecs+" needs no node, "+nodeSpecs+" is all that pass with fake nodes, and "+everySpec+" finds those")
	flag.BoolVar(&s.onEtcd, "etcd", false, "run on etcd in place of Spanner")
	flag.IntVar(&s.processes, "processes", 1, "how many specs to run at once")
	flag.Parse()
	if err := run(s, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(s settings, testFlags []string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	selection, err := selectionFlags(s.specs)
	if err != nil {
		return err
	}
	if _, err := exec.LookPath("kubectl"); err != nil {
		return fmt.Errorf("some specs run kubectl: %w", err)
	}
	if s.dir, err = filepath.Abs(s.dir); err != nil {
		return err
	}

	start := local.StartCluster
	if s.onEtcd {
		start = local.StartClusterOnEtcd
	}
	// One spec waits for a continue token to expire, and some create privileged pods.
	cluster, err := start(ctx, filepath.Join(s.bin, "kube-apiserver"), s.dir, "--etcd-compaction-interval=15s", "--allow-privileged")
	if err != nil {
		return err
	}
	// This also reports a panic of the watch cache's consistency checker.
	defer func() { err = errors.Join(err, cluster.Stop()) }()
	components := local.NewComponents(ctx)
	defer components.Kill()
	if s.specs == quickSpecs {
		// There are no nodes to wait for.
		selection = append(selection, "--num-nodes=1", "--allowed-not-ready-nodes=-1")
		err = components.StartControllerManager(&cluster.APIServer)
	} else {
		err = components.StartAll(&cluster.APIServer, fakeNodes)
	}
	if err != nil {
		return err
	}

	command := []string{filepath.Join(s.bin, "e2e.test")}
	if s.processes > 1 {
		command = []string{filepath.Join(s.bin, "ginkgo"), "--procs=" + strconv.Itoa(s.processes), "--timeout=24h", "--silence-skips", command[0], "--"}
	}
	command = append(append(command,
		"--kubeconfig="+cluster.Kubeconfig, "--report-dir="+s.dir, "--provider=skeleton", "--minStartupPods=-1",
		"--disable-log-dump", "--dump-logs-on-failure=false", "--ginkgo.fail-on-empty", "--ginkgo.silence-skips",
	), append(selection, testFlags...)...)
	specs := exec.CommandContext(components.Lost, command[0], command[1:]...)
	specs.Cancel = func() error { return specs.Process.Signal(os.Interrupt) }
	specs.Stdout, specs.Stderr = os.Stdout, os.Stderr
	if err = specs.Run(); err != nil {
		err = fmt.Errorf("conformance failed, with logs in %s: %w", s.dir, errors.Join(err, context.Cause(components.Lost)))
	}
	return errors.Join(err, writePassed(s.dir))
}
