package local

import (
	"context"
	"os"
	"path/filepath"

	"github.com/spannerstore/spannerstore/spannertest"
)

// Database is where a Cluster keeps its state.
const Database = "projects/local/instances/local/databases/kubernetes"

// Cluster is one apiserver on the Spanner emulator.
type Cluster struct {
	APIServer  APIServer
	Process    *Process
	Kubeconfig string

	emulator *spannertest.Emulator
}

// StartCluster returns once the apiserver is ready. It writes credentials, a
// kubeconfig and the log into dir, over those of any earlier run.
func StartCluster(ctx context.Context, binary, dir string, flags ...string) (*Cluster, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	c := &Cluster{
		Kubeconfig: filepath.Join(dir, "kubeconfig"),
		APIServer: APIServer{
			Binary:  binary,
			LogPath: filepath.Join(dir, "kube-apiserver.log"),
			Flags:   append(SpannerFlags(Database, "--spanner-create-schema"), flags...),
		},
	}
	if err := os.RemoveAll(c.APIServer.LogPath); err != nil {
		return nil, err
	}
	if c.APIServer.Credentials, err = NewCredentials(dir); err != nil {
		return nil, err
	}
	if c.APIServer.Port, err = FreePort(ctx); err != nil {
		return nil, err
	}
	if err := c.APIServer.WriteKubeconfig(c.Kubeconfig); err != nil {
		return nil, err
	}

	if c.emulator, err = spannertest.Start(ctx); err != nil {
		return nil, err
	}
	c.APIServer.EmulatorHost = c.emulator.Host
	if c.Process, err = c.APIServer.Start(); err != nil {
		c.emulator.Stop()
		return nil, err
	}
	if err := c.APIServer.WaitReady(ctx, c.Process); err != nil {
		c.Process.Kill()
		c.emulator.Stop()
		return nil, err
	}
	return c, nil
}

// Stop ends the apiserver and then the emulator, which it needs to the last.
// It returns an error if the apiserver failed, now or earlier.
func (c *Cluster) Stop() error {
	defer c.emulator.Stop()
	return c.Process.Stop()
}
