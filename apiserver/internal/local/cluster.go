package local

import (
	"context"
	"os"
	"path/filepath"

	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/spannertest"
)

// Database is where a Cluster keeps its state.
const Database = "projects/local/instances/local/databases/kubernetes"

// Cluster is one apiserver and its storage.
type Cluster struct {
	APIServer  APIServer
	Process    *Process
	Kubeconfig string

	stopStorage func()
}

// StartCluster returns once an apiserver on the Spanner emulator is ready. It writes
// credentials, a kubeconfig and the log into dir, over those of any earlier run.
func StartCluster(ctx context.Context, binary, dir string, flags ...string) (*Cluster, error) {
	emulator, err := spannertest.Start(ctx)
	if err != nil {
		return nil, err
	}
	server := APIServer{Binary: binary, EmulatorHost: emulator.Host, Flags: append(SpannerFlags(Database, "--spanner-create-schema"), flags...)}
	return startOn(ctx, emulator.Stop, server, dir)
}

// StartClusterOnFake is StartCluster for a machine that has no emulator.
func StartClusterOnFake(ctx context.Context, binary, dir string, flags ...string) (*Cluster, error) {
	host, stop, err := StartFake(ctx, fakespanner.Config{})
	if err != nil {
		return nil, err
	}
	server := APIServer{Binary: binary, EmulatorHost: host, Flags: append(SpannerFlags(Database, FakeFlags(host)...), flags...)}
	return startOn(ctx, stop, server, dir)
}

// StartClusterOnEtcd is StartCluster for comparisons. etcd is beside the apiserver's binary.
func StartClusterOnEtcd(ctx context.Context, binary, dir string, flags ...string) (*Cluster, error) {
	etcd, err := StartEtcd(ctx, filepath.Dir(binary), dir)
	if err != nil {
		return nil, err
	}
	return startOn(ctx, etcd.Kill, APIServer{Binary: binary, Flags: append([]string{etcd.Flag}, flags...)}, dir)
}

func startOn(ctx context.Context, stopStorage func(), server APIServer, dir string) (_ *Cluster, err error) {
	defer func() {
		if err != nil {
			stopStorage()
		}
	}()
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	server.LogPath = filepath.Join(dir, "kube-apiserver.log")
	if err := os.RemoveAll(server.LogPath); err != nil {
		return nil, err
	}
	isolation, err := isolationFlag(dir)
	if err != nil {
		return nil, err
	}
	server.Flags = append([]string{isolation}, server.Flags...)
	if server.Credentials, err = NewCredentials(dir); err != nil {
		return nil, err
	}
	if server.Port, err = FreePort(ctx); err != nil {
		return nil, err
	}
	c := &Cluster{APIServer: server, Kubeconfig: filepath.Join(dir, "kubeconfig"), stopStorage: stopStorage}
	if err := server.WriteKubeconfig(c.Kubeconfig); err != nil {
		return nil, err
	}
	if c.Process, err = server.Start(); err != nil {
		return nil, err
	}
	if err := server.WaitReady(ctx, c.Process); err != nil {
		c.Process.Kill()
		return nil, err
	}
	return c, nil
}

// isolationFlag keeps an apiserver from dialling the made-up addresses of nodes, pods
// and services. It sends that traffic to a socket that cannot exist.
func isolationFlag(dir string) (string, error) {
	const selection = `{"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration", "egressSelections": [
		{"name": "cluster", "connection": {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": "/dev/null/no-container-runs-here"}}}}]}`
	path := filepath.Join(dir, "egress.json")
	return "--egress-selector-config-file=" + path, os.WriteFile(path, []byte(selection), 0o600)
}

// Stop ends the apiserver and then the storage, which it needs to the last.
// It returns an error if the apiserver failed, now or earlier.
func (c *Cluster) Stop() error {
	defer c.stopStorage()
	return c.Process.Stop()
}
