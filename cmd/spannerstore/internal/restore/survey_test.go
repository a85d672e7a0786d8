package restore

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"
	"k8s.io/apiserver/pkg/storage/value"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/frame"
)

func (c cluster) reasons(plan *Plan) map[string]string {
	reasons := map[string]string{}
	require.NoError(c.t, plan.Each(func(write Write) error {
		if write.Action == rules.Leave {
			reasons[write.Key[len(prefix):]] = write.Reason
		}
		return nil
	}))
	return reasons
}

func TestHistoryTellsWhatHappenedBeforeADeletion(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{"pods/shop/done": object("1"), "pods/shop/killed": object("2"), "secrets/shop/replaced": ciphertext, "secrets/shop/edited": ciphertext})
		c.write(keyValues{"pods/shop/done": object("1", finished, renamed), "pods/shop/killed": object("2", terminating), "secrets/shop/replaced": ""})
		c.write(keyValues{"pods/shop/done": "", "pods/shop/killed": object("2", terminating, finished)})
		c.write(keyValues{"pods/shop/killed": "", "secrets/shop/replaced": ciphertext + "2", "secrets/shop/edited": ciphertext + "2"})

		plan := c.plan(everything(before))
		require.Contains(t, c.reasons(plan)["secrets/shop/replaced"], "made again")
		outcome, _ := c.apply(plan)
		require.Equal(t, Outcome{Revived: 2, Reverted: 1, Skipped: 1}, outcome)
		require.JSONEq(t, object("1", finished), c.contents()["pods/shop/done"])
		require.Equal(t, object("2"), c.contents()["pods/shop/killed"])
		require.Equal(t, ciphertext+"2", c.contents()["secrets/shop/replaced"])

		c.delete("secrets/shop/replaced")
		c.restore(everything(before))
		c.write(keyValues{"secrets/shop/replaced": ciphertext + "3"})
		require.Equal(t, Outcome{Reverted: 1}, c.restore(everything(before)), "what a restore revived is the same object")
	})
}

func TestAKeyringMendsOwnersAndWritesUnderTheCurrentKey(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		keyring := func(names ...string) *stored.Keyring {
			loaded, err := stored.LoadKeyring(t.Context(), storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", names...))
			require.NoError(t, err)
			return loaded
		}
		seal := func(with *stored.Keyring, key, value string) string {
			sealed, err := with.Seal(t.Context(), stored.Secrets, prefix+key, stored.NewObject([]byte(value)))
			require.NoError(t, err)
			return string(sealed)
		}
		const owner, owned, same = "deployments/shop/web", "secrets/shop/owned", "secrets/shop/same"
		old, current := keyring("old"), keyring("new")
		before := c.write(keyValues{owner: object("1"), owned: seal(old, owned, object("2", ownedBy("Deployment", "1"))), same: seal(old, same, object("3"))})
		c.write(keyValues{owner: "", owned: "", same: seal(current, same, object("3"))})

		request := everything(before)
		require.Len(t, c.reasons(c.plan(request)), 2)
		request.Keyring = keyring("old", "new")
		require.Contains(t, c.reasons(c.plan(request))[owned], "would write it under the key aesgcm:v1:old")
		request.Keyring = keyring("new", "old")
		require.Equal(t, Outcome{Revived: 2}, c.restore(request))
		revived := current.Open(t.Context(), stored.Secrets, prefix+owned, []byte(c.contents()[owned]))
		require.NotEqual(t, uid("1"), c.metadata(owner).UID)
		require.Equal(t, c.metadata(owner).UID, revived.Meta().OwnerReferences[0].UID)
		require.Empty(t, c.plan(request).Counts)
	})
}

func TestCompressedObjectsFollowTheirOwners(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		keys := storedtest.WriteKeys(t.TempDir(), "aesgcm", "secrets", "only")
		keyring, err := stored.LoadKeyring(t.Context(), keys)
		require.NoError(t, err)
		config, err := encryptionconfig.LoadEncryptionConfig(t.Context(), keys, false, "")
		require.NoError(t, err)
		const owner, pod, secret = "deployments/shop/web", "pods/shop/web", "secrets/shop/web"
		compress := func(plain string) []byte { return frame.Pack([]byte(plain + strings.Repeat(" ", 2000))) }
		sealed, err := config.Transformers[schema.GroupResource{Resource: "secrets"}].TransformToStorage(t.Context(),
			compress(object("3", ownedBy("Deployment", "1"))), value.DefaultContext(prefix+secret))
		require.NoError(t, err)
		before := c.write(keyValues{owner: string(compress(object("1"))), pod: string(compress(object("2", ownedBy("Deployment", "1")))), secret: string(sealed)})
		c.write(keyValues{owner: "", pod: "", secret: ""})

		request := everything(before)
		request.Keyring = keyring
		require.Equal(t, Outcome{Revived: 3}, c.restore(request))
		require.NotEqual(t, uid("1"), c.metadata(owner).UID)
		require.Equal(t, c.metadata(owner).UID, c.metadata(pod).OwnerReferences[0].UID)
		revived := keyring.Open(t.Context(), stored.Secrets, prefix+secret, []byte(c.contents()[secret]))
		require.Equal(t, c.metadata(owner).UID, revived.Meta().OwnerReferences[0].UID)
		require.Empty(t, c.plan(request).Counts)
	})
}

func TestObjectsWaitIfTheirDefinitionIsMadeAgainAfterThePlan(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		plan := c.plan(everything(c.loseShop()))
		c.write(keyValues{definition: object("a")})
		_, overtaken := c.apply(plan)
		require.Equal(t, []string{definition, "example.com/widgets/shop/one"}, overtaken)
		require.NotContains(t, c.contents(), "example.com/widgets/shop/one")
	})
}

func TestTheLastSecretReturnsUnlessAnAPIServerHasStartedSince(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const secret, lease = "secrets/shop/only", "leases/kube-system/apiserver-one"
		leaseWith := func(spec string) string {
			return string(storedtest.New("coordination.k8s.io/v1 Lease", "apiserver-one", "1").Set(`{spec: {` + spec + `}}`).Value())
		}
		before := c.write(keyValues{secret: ciphertext, lease: leaseWith("holderIdentity: first")})
		c.write(keyValues{secret: "", lease: leaseWith("holderIdentity: first, leaseDurationSeconds: 1")})
		require.Empty(t, c.reasons(c.plan(everything(before))))
		c.write(keyValues{lease: leaseWith("holderIdentity: second")})
		require.Contains(t, c.reasons(c.plan(everything(before)))[secret], "may be unable to read it")
	})
}

func TestObjectsWaitUntilTheDeletionOfTheirNamespaceIsCalledOff(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{"namespaces/shop": object("0"), "deployments/shop/web": object("1")})
		c.write(keyValues{"namespaces/shop": object("0", terminating), "deployments/shop/web": ""})
		plan := c.plan(everything(before))
		c.write(keyValues{"namespaces/shop": object("0", terminating, finished)})
		outcome, _ := c.apply(plan)
		require.Equal(t, Outcome{Skipped: 2, Overtaken: 2}, outcome)

		require.Equal(t, Outcome{Revived: 1, Reverted: 1}, c.restore(everything(before)))
		log := c.Log()
		require.GreaterOrEqual(t, log[len(log)-1].Revision.Timestamp().Sub(log[len(log)-2].Revision.Timestamp()), settleDelay)
	})
}
