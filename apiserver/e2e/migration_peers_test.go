//go:build migration

package e2e

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

// peer is a process of bin/etcd or bin/kine.
type peer struct {
	url     string
	client  *clientv3.Client
	process *local.Process

	name, dir string
	flags     []string
}

func onEachPeer(t *testing.T, run func(*testing.T, *peer)) {
	for _, name := range []string{"etcd", "kine"} {
		t.Run(name, func(t *testing.T) { run(t, startPeer(t, name)) })
	}
}

func startPeer(t *testing.T, name string) *peer {
	t.Helper()
	clients, members := freeURL(t), freeURL(t)
	p := &peer{url: clients.String(), name: name, dir: t.TempDir(), flags: map[string][]string{
		"etcd": {
			"--listen-client-urls=" + clients.String(), "--advertise-client-urls=" + clients.String(), "--listen-peer-urls=" + members.String(),
			"--initial-advertise-peer-urls=" + members.String(), "--initial-cluster=default=" + members.String(),
		},
		"kine": {"--listen-address=" + clients.Host, "--metrics-bind-address=0", "--compact-min-retain=10"},
	}[name]}
	var err error
	p.client, err = clientv3.New(clientv3.Config{Endpoints: []string{p.url}, Logger: zap.NewNop()})
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.client.Close() })
	p.start(t)
	return p
}

// start uses the data that an earlier process left.
func (p *peer) start(t *testing.T) {
	t.Helper()
	p.process = startProgram(t, p.dir, p.name, p.flags...)
	parent := t.Context()
	eventually(t, func(t *assert.CollectT) {
		ctx, cancel := context.WithTimeout(parent, time.Second)
		defer cancel()
		_, err := p.client.Get(ctx, "/")
		assert.NoError(t, err)
	})
}

// create is an apiserver's, the only kind that kine takes.
func (p *peer) create(ctx context.Context, key, value string) error {
	_, err := p.client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).Then(clientv3.OpPut(key, value)).Commit()
	return err
}

// requireCopiedTo compares every key that cannot expire.
func (p *peer) requireCopiedTo(t *testing.T, database string) {
	t.Helper()
	source, err := p.client.Get(t.Context(), "/", clientv3.WithPrefix())
	require.NoError(t, err)
	rows := storedRows(t, database, "/")
	for _, held := range source.Kvs {
		if key := string(held.Key); held.Lease == 0 {
			require.Equal(t, key, rows[key].Key)
			require.Equal(t, string(held.Value), string(rows[key].Value), key)
			delete(rows, key)
		}
	}
	for key, row := range rows {
		require.Positive(t, row.TTL, "%s is not in the source", key)
	}
}

func binary(t *testing.T, name string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join(checkout, "bin", name))
	require.NoError(t, err)
	return path
}

func startProgram(t *testing.T, dir, name string, args ...string) *local.Process {
	t.Helper()
	cmd := exec.Command(binary(t, name), args...)
	cmd.Dir = dir
	process, err := local.StartProcess(cmd, filepath.Join(t.TempDir(), filepath.Base(name)+".log"))
	require.NoError(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("the end of the log of %s:\n%s", name, process.LogTail(15))
		}
	})
	return process
}

// operator runs bin/spannerstore on the database that it names.
type operator string

func (o operator) start(t *testing.T, args ...string) *local.Process {
	t.Helper()
	return startProgram(t, "", "spannerstore", append(args, "--database="+string(o))...)
}

// run returns both outputs.
func (o operator) run(t *testing.T, args ...string) string {
	t.Helper()
	command := o.start(t, args...)
	require.NoError(t, command.Wait(), command.Log())
	return command.Log()
}

func (o operator) fails(t *testing.T, message string, args ...string) {
	t.Helper()
	command := o.start(t, args...)
	require.Error(t, command.Wait(), command.Log())
	require.Contains(t, command.Log(), message)
}

// follow returns once the copy is verified and being mirrored.
func (o operator) follow(t *testing.T, source *peer) *local.Process {
	t.Helper()
	return awaitFollowing(t, o.start(t, "import", "--from-etcd", source.url, "--follow"))
}

func awaitFollowing(t *testing.T, follower *local.Process) *local.Process {
	t.Helper()
	for !strings.Contains(follower.Log(), "following: ") {
		select {
		case <-follower.Exited():
			t.Fatal(follower.Failure())
		case <-time.After(100 * time.Millisecond):
		}
	}
	return follower
}
