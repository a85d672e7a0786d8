package local

import (
	"context"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Endpoint describes a `spannerstore serve` that listens on loopback.
type Endpoint struct {
	// Binary is the spannerstore command.
	Binary   string
	Database string
	LogPath  string
	// EmulatorHost is where the server finds Spanner.
	EmulatorHost string
	// Secure serves https. Flags must then name the certificate.
	Secure bool
	Flags  []string

	port int
}

// URL is where clients connect, once Start has been called.
func (e *Endpoint) URL() string {
	if e.Secure {
		return "https://" + e.address()
	}
	return "http://" + e.address()
}

func (e *Endpoint) address() string { return net.JoinHostPort(loopback, strconv.Itoa(e.port)) }

// Start returns once the server has opened the database, whose schema it creates. A restart keeps the port.
func (e *Endpoint) Start(ctx context.Context) (process *Process, err error) {
	if e.port == 0 {
		if e.port, err = FreePort(ctx); err != nil {
			return nil, err
		}
	}
	if err := os.RemoveAll(e.LogPath); err != nil {
		return nil, err
	}
	flags := append([]string{"serve", "--database=" + e.Database, "--spanner-create-schema", "--listen-client-urls=" + e.URL()}, e.Flags...)
	cmd := exec.Command(e.Binary, flags...) // Process stops it, gracefully.
	cmd.Env = append(os.Environ(), "SPANNER_EMULATOR_HOST="+e.EmulatorHost)
	if process, err = StartProcess(cmd, e.LogPath); err != nil {
		return nil, err
	}
	err = wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, readyTimeout, true, func(context.Context) (bool, error) {
		select {
		case <-process.Exited():
			return false, process.Failure()
		default:
			return strings.Contains(process.Log(), "Serving etcd's protocol"), nil
		}
	})
	if err != nil {
		process.Kill()
		return nil, err
	}
	return process, nil
}
