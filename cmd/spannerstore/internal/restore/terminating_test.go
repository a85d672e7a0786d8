package restore

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	namespaceKey = "namespaces/shop"
	accountKey   = "serviceaccounts/shop/default"
)

var (
	pullingAccount = storedtest.New("v1 ServiceAccount", "default", "4").By("kubectl", `{imagePullSecrets: [{name: registry}]}`)
	blankAccount   = storedtest.New("v1 ServiceAccount", "default", "a")
)

func TestABlankAccountIsRefilledBeforeAnyPodIsMade(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{namespaceKey: object("0"), accountKey: string(pullingAccount.Value()), deploymentKey: object("1")})
		c.write(keyValues{namespaceKey: object("0", terminating), accountKey: "", deploymentKey: ""})
		plan := c.plan(everything(before))
		c.write(keyValues{accountKey: string(blankAccount.Value())})
		written := len(c.Log())

		outcome, _ := c.apply(plan)
		require.Equal(t, Outcome{Revived: 2, Reverted: 1}, outcome)
		account := stored.NewObject([]byte(c.contents()[accountKey]))
		require.Len(t, account.List("imagePullSecrets"), 1)
		require.Equal(t, uid("a"), account.Meta().UID)
		placeOf := func(key string) int {
			return slices.IndexFunc(c.Log()[written:], func(change table.Change) bool { return change.Key == prefix+key })
		}
		require.Less(t, placeOf(accountKey), placeOf(deploymentKey))
		require.Empty(t, c.plan(everything(before)).Counts)
	})
}

func TestNothingIsTiedToTheOldUIDOfARefilledAccount(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		owned := storedtest.New("v1 ConfigMap", "settings", "8").OwnedBy("kubectl", pullingAccount)
		before := c.write(keyValues{accountKey: string(pullingAccount.Value()), settingsKey: string(owned.Value())})
		c.delete(accountKey, settingsKey)
		plan := c.plan(everything(before))
		c.write(keyValues{accountKey: string(blankAccount.Value())})
		_, overtaken := c.apply(plan)
		require.Equal(t, []string{settingsKey}, overtaken)
	})
}

func TestWhatANamespacesControllerTakesAfterThePlanIsReported(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		before := c.write(keyValues{namespaceKey: object("0"), settingsKey: object("8")})
		c.write(keyValues{namespaceKey: object("0", terminating)})
		plan := c.plan(everything(before))
		c.delete(settingsKey)
		outcome, overtaken := c.apply(plan)
		require.Equal(t, Outcome{Reverted: 1, Skipped: 1, Overtaken: 1}, outcome)
		require.Equal(t, []string{settingsKey}, overtaken)
		require.Equal(t, Outcome{Revived: 1}, c.restore(everything(before)))
	})
}
