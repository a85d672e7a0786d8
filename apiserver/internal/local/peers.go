package local

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Peer is a running etcd, kine or bare store, which Spanner is compared with.
type Peer struct {
	*Process
	URL string
	// Flag puts an apiserver on it.
	Flag string
}

// StartEtcd starts one empty member, with its files in dir.
func StartEtcd(ctx context.Context, binaries, dir string) (*Peer, error) {
	members, err := FreeAddress(ctx)
	if err != nil {
		return nil, err
	}
	return startPeer(ctx, binaries, "etcd", dir, nil, func(address string) []string {
		return []string{
			"--listen-client-urls=http://" + address, "--advertise-client-urls=http://" + address,
			"--listen-peer-urls=http://" + members, "--initial-advertise-peer-urls=http://" + members, "--initial-cluster=default=http://" + members,
			"--quota-backend-bytes=8589934592",
		}
	})
}

// StartKine starts an empty kine on SQLite, with its files in dir.
func StartKine(ctx context.Context, binaries, dir string) (*Peer, error) {
	return startPeer(ctx, binaries, "kine", dir, nil, func(address string) []string {
		return []string{"--listen-address=" + address, "--metrics-bind-address=0"}
	})
}

// StartBareStore starts the benchmarks' floor on an emulator, and returns a URL for each of so many servers.
func StartBareStore(ctx context.Context, binaries, dir, emulatorHost string, servers int) (_ *Peer, urls []string, err error) {
	var others []string
	for range servers - 1 {
		address, err := FreeAddress(ctx)
		if err != nil {
			return nil, nil, err
		}
		others, urls = append(others, address), append(urls, "http://"+address)
	}
	// It listens on its last address last.
	peer, err := startPeer(ctx, binaries, "bare-store", dir, []string{"SPANNER_EMULATOR_HOST=" + emulatorHost}, func(address string) []string {
		return []string{"-listen=" + strings.Join(append(others, address), ",")}
	})
	if err != nil {
		return nil, nil, err
	}
	return peer, append(urls, peer.URL), nil
}

// startPeer relies on the servers keeping their data in the working directory.
func startPeer(ctx context.Context, binaries, name, dir string, env []string, flags func(address string) []string) (*Peer, error) {
	binary, err := filepath.Abs(filepath.Join(binaries, name))
	if err != nil {
		return nil, err
	}
	address, err := FreeAddress(ctx)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(binary, flags(address)...) // Its owner kills it.
	cmd.Dir, cmd.Env = filepath.Join(dir, name), append(os.Environ(), env...)
	if err := os.RemoveAll(cmd.Dir); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(cmd.Dir, 0o700); err != nil {
		return nil, err
	}
	process, err := StartProcess(cmd, filepath.Join(cmd.Dir, name+".log"))
	if err != nil {
		return nil, fmt.Errorf("%w: run `make bench-tools`", err)
	}
	err = wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		select {
		case <-process.Exited():
			return false, process.Failure()
		default:
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
			return err == nil && conn.Close() == nil, nil
		}
	})
	if err != nil {
		process.Kill()
		return nil, err
	}
	url := "http://" + address
	return &Peer{Process: process, URL: url, Flag: "--etcd-servers=" + url}, nil
}

// FreeAddress is FreePort with the host.
func FreeAddress(ctx context.Context) (string, error) {
	port, err := FreePort(ctx)
	return fmt.Sprint(loopback, ":", port), err
}
