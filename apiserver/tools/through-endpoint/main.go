// Command through-endpoint stands in for kube-apiserver, so that whatever runs one
// on the library can run it on the etcd endpoint instead. It gives the Spanner flags
// to `spannerstore serve`, and the others to a kube-apiserver with --etcd-servers.
// Both binaries are in the directory above its own.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(arguments []string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	own := filepath.Dir(self)
	endpoint := local.Endpoint{
		Binary: filepath.Join(own, "..", "spannerstore"), LogPath: filepath.Join(own, "serve.log"),
		EmulatorHost: os.Getenv("SPANNER_EMULATOR_HOST"),
	}
	var flags []string
	for _, argument := range arguments {
		switch name, value, _ := strings.Cut(argument, "="); {
		case name == "--spanner-database":
			endpoint.Database = value
		case strings.HasPrefix(name, "--spanner-"):
			endpoint.Flags = append(endpoint.Flags, argument)
		case name != "--storage-backend":
			flags = append(flags, argument)
		}
	}
	serving, err := endpoint.Start(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, serving.Stop()) }()

	cmd := exec.Command(filepath.Join(own, "..", "kube-apiserver"), append(flags, "--etcd-servers="+endpoint.URL())...) // Process stops it, gracefully.
	logPath := filepath.Join(own, "kube-apiserver.log")
	if err := os.RemoveAll(logPath); err != nil {
		return err
	}
	apiserver, err := local.StartProcess(cmd, logPath)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return apiserver.Stop()
	case <-apiserver.Exited():
		return apiserver.Failure()
	}
}
