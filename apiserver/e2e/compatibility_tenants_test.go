//go:build compatibility

package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func (r replicas) run(t *testing.T, args ...string) string {
	output, err := exec.CommandContext(t.Context(), filepath.Join(checkout, "bin", "spannerstore"), append(args, "--database="+r.database)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

// as returns the flags of an apiserver with a tenant's certificate.
func (r replicas) as(t *testing.T, tenant string) []string {
	var err error
	r.client, err = r.authority.Write(t.TempDir(), tenant)
	require.NoError(t, err)
	return r.flags(r.a, r.b)
}

// TestCompatibilityOfATenantsLife takes an encrypted cluster from etcd, under running replicas.
func TestCompatibilityOfATenantsLife(t *testing.T) {
	r, source, encryption := startReplicas(t, "--tenants"), startEtcd(t, t.TempDir(), nil), encryptSecretsFlag(t)
	startStock := func(storage []string) *server {
		s := newServer(t, append(storage, encryption)...)
		s.Binary = stockBinary(strings.Fields(*stockVersions)[0], "kube-apiserver")
		start(t, s)
		return s
	}
	passwords := func(s *server) (found []string) {
		secrets, err := s.client.CoreV1().Secrets(namespace).List(t.Context(), metav1.ListOptions{})
		require.NoError(t, err)
		for _, secret := range secrets.Items {
			found = append(found, string(secret.Data["password"]))
		}
		return found
	}
	before := startStock(source.flags())
	before.createSecret(t, "a", "from etcd")
	before.stop(t)

	r.run(t, "tenant", "add", "blue", "--own-keys", "--quota", "8Gi")
	r.run(t, "import", "--from-etcd", source.url, "--tenant", "blue")
	blue := startStock(r.as(t, "blue"))
	then := blue.createConfigMap(t, "before-the-clone").ResourceVersion
	blue.createSecret(t, "b", "later")
	require.Equal(t, []string{"from etcd", "later"}, passwords(blue))

	r.run(t, "tenant", "clone", "blue", "staging", "--at", then)
	r.run(t, "tenant", "set", "blue", "--state", "suspended")
	create := func(s *server, name string) error {
		_, err := s.client.CoreV1().ConfigMaps(namespace).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: named(name)}, metav1.CreateOptions{})
		return err
	}
	require.ErrorContains(t, create(blue, "refused"), "the tenant blue is suspended")
	staging := startStock(r.as(t, "staging"))
	require.Equal(t, []string{"from etcd"}, passwords(staging))
	eventually(t, func(c *assert.CollectT) {
		assert.Regexp(c, `blue +suspended +own +\d+ .* 8.0 GiB .*\nstaging +serving +own +\d+ .* clusterroles `, r.run(t, "tenant", "ls"))
	})
	t.Log(r.run(t, "tenant", "ls"))

	// An apiserver that has waited out a suspension goes on, and one past its quota can still start.
	r.run(t, "tenant", "set", "blue", "--state", "serving")
	eventually(t, func(c *assert.CollectT) { assert.NoError(c, create(blue, "after-the-suspension")) })
	staging.stop(t)
	r.run(t, "tenant", "set", "staging", "--quota", "100Ki")
	start(t, staging)
	require.ErrorContains(t, create(staging, "refused"), "database space exceeded")
	require.NoError(t, staging.client.CoreV1().Secrets(namespace).Delete(t.Context(), "a", metav1.DeleteOptions{}))
}
