// Package spannertest runs Google's Cloud Spanner emulator for tests, and gives
// each test a database of its own.
package spannertest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

const (
	hostVariable = "SPANNER_EMULATOR_HOST"
	// programVariable names a program to launch in place of the emulator. This project's own tests name their fake in it.
	programVariable = "SPANNERSTORE_TEST_EMULATOR"
	dockerImage     = "gcr.io/cloud-spanner-emulator/emulator"
	// startTimeout allows for Docker's pull of the image.
	startTimeout = 5 * time.Minute
)

// ErrNoEmulator means that the machine has neither the Cloud SDK's emulator nor Docker.
var ErrNoEmulator = errors.New("no Spanner emulator found: run `gcloud components install cloud-spanner-emulator` " +
	"(or `apt-get install google-cloud-cli-spanner-emulator`), start Docker, or set " + hostVariable)

// Emulator is a running emulator. It keeps nothing on disk.
type Emulator struct {
	// Host is the value for SPANNER_EMULATOR_HOST.
	Host string

	command *exec.Cmd
	exited  chan struct{}
	// output may be read once it has exited.
	output *bytes.Buffer
	// unused is the databases whose tests have ended, oldest first.
	unused chan spannerdb.Name
}

// launched maps each host to its *Emulator, for those that this process has launched and not stopped.
var launched sync.Map

// Start returns the emulator that SPANNER_EMULATOR_HOST names, which ignores
// flags, or else launches one.
func Start(ctx context.Context, flags ...string) (*Emulator, error) {
	if host := os.Getenv(hostVariable); host != "" {
		return &Emulator{Host: host}, nil
	}
	return Launch(ctx, flags...)
}

// Launch starts a new emulator on a free loopback port, from the Cloud SDK or
// else from Google's Docker image, and passes it flags. ctx bounds only the start.
func Launch(ctx context.Context, flags ...string) (*Emulator, error) {
	host, err := freeLoopbackAddress()
	if err != nil {
		return nil, err
	}
	command, err := emulatorCommand(host, flags)
	if err != nil {
		return nil, err
	}
	emulator := &Emulator{Host: host, command: command, exited: make(chan struct{}), output: new(bytes.Buffer), unused: make(chan spannerdb.Name, unusedKept)}
	command.Stdout, command.Stderr = emulator.output, emulator.output
	command.SysProcAttr = childAttributes()
	if err := command.Start(); err != nil {
		return nil, fmt.Errorf("starting the Spanner emulator: %w", err)
	}
	go func() {
		defer close(emulator.exited)
		_ = command.Wait() // Stop ends it with a signal.
	}()
	err = wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, startTimeout, true, func(ctx context.Context) (bool, error) {
		select {
		case <-emulator.exited:
			return false, fmt.Errorf("it exited: %s", emulator.output)
		default:
		}
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", host)
		return err == nil && conn.Close() == nil, nil
	})
	if err != nil {
		emulator.Stop()
		return nil, fmt.Errorf("starting the Spanner emulator: %w", err)
	}
	launched.Store(host, emulator)
	return emulator, nil
}

// Stop ends an emulator that this process launched, and leaves any other alone.
func (e *Emulator) Stop() {
	if e.command != nil {
		launched.Delete(e.Host)
		_ = e.command.Process.Signal(syscall.SIGTERM) // It may have exited already.
		<-e.exited
	}
}

func emulatorCommand(host string, flags []string) (*exec.Cmd, error) {
	if program := cmp.Or(os.Getenv(programVariable), sdkEmulator()); program != "" {
		return exec.Command(program, append([]string{"--host_port=" + host}, flags...)...), nil
	}
	if docker, err := exec.LookPath("docker"); err == nil && exec.Command(docker, "info").Run() == nil {
		arguments := []string{"run", "--rm", "--init", "--publish", host + ":9010", dockerImage, "./emulator_main", "--host_port=0.0.0.0:9010"}
		return exec.Command(docker, append(arguments, flags...)...), nil
	}
	return nil, ErrNoEmulator
}

// sdkEmulator returns the path of the Cloud SDK's emulator, or "". It looks beside gcloud, which is quicker than asking it.
func sdkEmulator() string {
	gcloud, err := exec.LookPath("gcloud")
	if err == nil {
		gcloud, err = filepath.EvalSymlinks(gcloud)
	}
	if err != nil {
		return ""
	}
	program, _ := exec.LookPath(filepath.Join(filepath.Dir(gcloud), "cloud_spanner_emulator", "emulator_main"))
	return program
}

func freeLoopbackAddress() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}
