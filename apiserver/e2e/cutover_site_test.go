//go:build migration

package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
	"github.com/spannerstore/spannerstore/internal/testkit/certs"
	"github.com/spannerstore/spannerstore/internal/testkit/fakeserver"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// moveSite is where a cluster moves: three members of etcd with TLS, two replicas before them, and
// the fake Spanner with production's latencies, whose log is the truth that histories are checked against.
type moveSite struct {
	*testing.T
	members  []*member
	replicas []*replica
	// etcd reaches the members directly.
	etcd *clientv3.Client

	spanner     *fakespanner.Spanner
	spannerHost string
	files       certs.Files
	tls         *tls.Config
}

// member is a process of etcd.
type member struct {
	url, binary, dir string
	flags            []string
	process          *local.Process
}

// newMoveSite starts etcd from a file in bin/.
func newMoveSite(t *testing.T, etcdBinary string) *moveSite {
	authority, server := certs.NewAuthority(), fakeserver.Start(t)
	s := &moveSite{T: t, spanner: fakespanner.New(fakespanner.Production), spannerHost: server.Host, tls: authority.Config("client")}
	server.Create(s.spanner, local.Database)
	var err error
	s.files, err = authority.Write(t.TempDir(), "site")
	require.NoError(t, err)
	var peers []string
	for i := range 3 {
		clients, peer := freeURL(t), freeURL(t)
		clients.Scheme = "https"
		peers = append(peers, fmt.Sprint("etcd-", i, "=", peer.String()))
		s.members = append(s.members, &member{url: clients.String(), binary: etcdBinary, dir: t.TempDir(), flags: append(s.files.ServerFlags(),
			fmt.Sprint("--name=etcd-", i), "--listen-client-urls="+clients.String(), "--advertise-client-urls="+clients.String(),
			"--listen-peer-urls="+peer.String(), "--initial-advertise-peer-urls="+peer.String(), "--log-level=warn")})
	}
	for _, m := range s.members {
		m.flags = append(m.flags, "--initial-cluster="+strings.Join(peers, ","))
	}
	s.etcd = s.connect(s.etcdURLs()...)
	s.startEtcd()
	return s
}

func (s *moveSite) etcdURLs() (urls []string) {
	for _, m := range s.members {
		urls = append(urls, m.url)
	}
	return urls
}

func (s *moveSite) replicaURLs() (urls []string) {
	for _, r := range s.replicas {
		urls = append(urls, r.URL())
	}
	return urls
}

func (s *moveSite) connect(urls ...string) *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: urls, TLS: s.tls, Logger: zap.NewNop()})
	require.NoError(s, err)
	s.Cleanup(func() { _ = client.Close() })
	return client
}

func (m *member) start(t *testing.T) { m.process = startProgram(t, m.dir, m.binary, m.flags...) }

// startEtcd returns once every member answers. They use the data that earlier processes left.
func (s *moveSite) startEtcd() {
	for _, m := range s.members {
		m.start(s.T)
	}
	s.leader()
}

func (s *moveSite) killEtcd() {
	for _, m := range s.members {
		m.process.Kill()
	}
}

// leader waits until every member has one.
func (s *moveSite) leader() (leader *member) {
	eventually(s.T, func(t *assert.CollectT) {
		leader = nil
		for _, m := range s.members {
			ctx, cancel := context.WithTimeout(s.Context(), time.Second)
			status, err := s.etcd.Status(ctx, m.url)
			cancel()
			require.NoError(t, err)
			require.NotZero(t, status.Leader)
			if status.Leader == status.Header.MemberId {
				leader = m
			}
		}
		require.NotNil(t, leader)
	})
	return leader
}

func (s *moveSite) sourceFlags() []string {
	return []string{"--from-etcd=" + strings.Join(s.etcdURLs(), ","), "--cacert=" + s.files.CA, "--cert=" + s.files.Cert, "--key=" + s.files.Key}
}

func (s *moveSite) startReplicas() {
	for range 2 {
		r := &replica{Endpoint: local.Endpoint{
			Binary: binary(s.T, "spannerstore"), Database: local.Database, LogPath: filepath.Join(s.TempDir(), "serve.log"), EmulatorHost: s.spannerHost,
			Secure: true, Flags: slices.Concat(s.files.ServerFlags(), s.sourceFlags(), local.FakeFlags(s.spannerHost), []string{"--spanner-create-schema=false"}),
		}}
		r.start(s.T)
		s.Cleanup(func() {
			r.process.Kill()
			if s.Failed() {
				s.Logf("the end of a replica's log:\n%s", r.process.LogTail(15))
			}
		})
		s.replicas = append(s.replicas, r)
	}
}

// command returns the arguments of a command on the source, which reaches Spanner at a host.
func (s *moveSite) command(spannerHost string, args ...string) []string {
	return slices.Concat(args, s.sourceFlags(), local.FakeFlags(spannerHost))
}

func (s *moveSite) follow() *local.Process {
	return awaitFollowing(s.T, operator(local.Database).start(s.T, s.command(s.spannerHost, "import", "--follow")...))
}

func (s *moveSite) cutover() string {
	return operator(local.Database).run(s.T, s.command(s.spannerHost, "cutover", "--yes")...)
}

// apiserverFlags put an apiserver on etcd or on replicas.
func (s *moveSite) apiserverFlags(urls []string) []string {
	return []string{"--etcd-servers=" + strings.Join(urls, ","), "--etcd-cafile=" + s.files.CA, "--etcd-certfile=" + s.files.Cert, "--etcd-keyfile=" + s.files.Key}
}

// runPrinted runs the last line of a command's output in a shell, with bin/ on the PATH.
func (s *moveSite) runPrinted(output string) {
	lines := strings.Split(strings.TrimSpace(output), "\n")
	shell := exec.CommandContext(s.Context(), "bash", "-c", `PATH=$0:$PATH; `+lines[len(lines)-1], binary(s.T, ""))
	said, err := shell.CombinedOutput()
	require.NoError(s, err, "%s", said)
}
