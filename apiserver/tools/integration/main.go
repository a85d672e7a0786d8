// Command integration is `make integration`: it runs a package of Kubernetes' own
// integration tests, unmodified, against `spannerstore serve` on the emulator.
//
// A test that fails there is run on etcd too. The command fails if etcd passes
// what the endpoint does not, unless differences.go gives the reason.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/spannertest"
)

// suite is one package of k8s.io/kubernetes/test/integration.
type suite struct {
	name string
	// The paths are absolute, as the tests run in the directory of their source.
	binaries, logs, source string
}

func main() {
	bin := flag.String("bin", "bin", "the `directory` of spannerstore, etcd and integration/PACKAGE.test")
	dir := flag.String("dir", filepath.Join(".run", "integration"), "the `directory` for logs")
	kubernetes := flag.String("kubernetes", "", "a `directory` laid out as a checkout of Kubernetes, with test/integration")
	only := flag.String("run", "", "run only the tests that match a `regexp`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	binaries, binErr := filepath.Abs(*bin)
	logs, dirErr := filepath.Abs(*dir)
	chosen, runErr := regexp.Compile(*only)
	err := errors.Join(binErr, dirErr, runErr, os.MkdirAll(logs, 0o700))
	if err == nil {
		for _, name := range flag.Args() {
			err = errors.Join(err, suite{name, binaries, logs, filepath.Join(*kubernetes, "test", "integration", name)}.run(ctx, chosen))
		}
	}
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func (s suite) run(ctx context.Context, chosen *regexp.Regexp) error {
	listed, err := s.command(ctx, "-test.list=^Test").Output()
	if err != nil {
		return fmt.Errorf("listing the tests of %s: %w", s.name, err)
	}
	var unexplained []string
	for test := range strings.FieldsSeq(string(listed)) {
		if !chosen.MatchString(test) {
			continue
		}
		failed, err := s.onEndpoint(ctx, test)
		if err != nil {
			return err
		}
		if len(failed) == 0 {
			fmt.Println("ok", s.name, test)
			continue
		}
		// With no server at the URL, the tests start an etcd of their own.
		failedOnEtcd, err := s.failures(ctx, test, "etcd", "http://127.0.0.1:1")
		if err != nil {
			return err
		}
		for _, name := range failed {
			switch reason := differenceBehind(name); {
			case slices.Contains(failedOnEtcd, name):
				fmt.Println("fails on etcd too", s.name, name)
			case reason != "":
				fmt.Println("differs", s.name, name+":", reason)
			default:
				fmt.Println("FAIL", s.name, name)
				unexplained = append(unexplained, name)
			}
		}
	}
	if len(unexplained) > 0 {
		return fmt.Errorf("in %s, only etcd passes %s; the logs are in %s", s.name, strings.Join(unexplained, ", "), s.logs)
	}
	return nil
}

// onEndpoint gives the test an emulator of its own, as one grows slower with all that it has done.
func (s suite) onEndpoint(ctx context.Context, test string) (failed []string, err error) {
	emulator, err := spannertest.Launch(ctx)
	if err != nil {
		return nil, err
	}
	defer emulator.Stop()
	endpoint := local.Endpoint{
		Binary: filepath.Join(s.binaries, "spannerstore"), Database: local.Database,
		EmulatorHost: emulator.Host, LogPath: s.logPath(test, "serve"),
		// Some tests expect etcd's limit.
		Flags: []string{"--max-request-bytes=1572864"},
	}
	process, err := endpoint.Start(ctx)
	if err != nil {
		return nil, err
	}
	failed, err = s.failures(ctx, test, "endpoint", endpoint.URL())
	return failed, errors.Join(err, process.Stop())
}

var failure = regexp.MustCompile(`(?m)^\s*--- FAIL: (\S+)`)

// failures returns the innermost tests that fail, or the whole test if it crashes.
func (s suite) failures(ctx context.Context, test, storage, url string) (failed []string, err error) {
	cmd := s.command(ctx, "-test.v", "-test.timeout=30m", "-test.run=^"+test+"$")
	cmd.Env = append(cmd.Env, "KUBE_INTEGRATION_ETCD_URL="+url)
	output, exit := cmd.CombinedOutput()
	if err := errors.Join(ctx.Err(), os.WriteFile(s.logPath(test, storage), output, 0o600)); err != nil || exit == nil {
		return nil, err
	}
	for _, match := range failure.FindAllSubmatch(output, -1) {
		if name := string(match[1]); !bytes.Contains(output, []byte("--- FAIL: "+name+"/")) {
			failed = append(failed, name)
		}
	}
	if len(failed) == 0 {
		failed = []string{test}
	}
	return failed, nil
}

func (s suite) command(ctx context.Context, flags ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(s.binaries, "integration", s.name+".test"), flags...)
	cmd.Dir, cmd.Env = s.source, append(os.Environ(), "PATH="+s.binaries+string(os.PathListSeparator)+os.Getenv("PATH"))
	return cmd
}

func (s suite) logPath(test, what string) string {
	return filepath.Join(s.logs, filepath.Base(s.name)+"."+test+"."+what+".log")
}
