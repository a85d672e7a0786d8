package usage_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// apiserverPrefixes are as they are stored. Those with two slashes are own keys.
var apiserverPrefixes = []string{
	"/blue", "/blue/registry", "/blue/prod", "/blue/eu/prod/registry", "/blue/events/prod", "/blue/leases/prod",
	"/blue/", "/blue//registry", "/blue//kubernetes.io", "/blue//eu/prod",
}

func create(account *usage.Account, key string, valueBytes int) {
	account.Apply(&table.Change{Kind: table.Created, Key: key, Value: make([]byte, valueBytes)})
}

func TestFullQuotaLeavesRoomForLeasesAndEventsUnderAnyPrefix(t *testing.T) {
	for _, prefix := range apiserverPrefixes {
		account := usage.NewAccount("/blue/", usage.Quota{Bytes: 4000})
		create(account, prefix+"/secrets/shop/large", 4000)
		for key, want := range map[string]error{
			"/leases/kube-system/kube-scheduler": nil,
			"/leases/kube-node-lease/node-1":     nil,
			"/masterleases/10.0.0.1":             nil,
			"/peerserverleases/apiserver-a":      nil,
			"/events/shop/web.1":                 nil,
			"/events/masterleases/web.1":         nil,
			"/pods/shop/web":                     usage.ErrNoSpace,
			"/pods/leases/web":                   usage.ErrNoSpace,
			"/pods/events/web":                   usage.ErrNoSpace,
			"/minions/leases":                    usage.ErrNoSpace,
			"/example.com/releases/shop/web":     usage.ErrNoSpace,
		} {
			require.Equal(t, want, account.CheckSpace(prefix+key, 100, nil), prefix+key)
		}
	}
}

func TestUsedUpWritesLeaveRoomForLeasesUnderAnyPrefix(t *testing.T) {
	for _, prefix := range append(apiserverPrefixes, "/blue/prod.example.com", "/blue//registry/prod.example.com") {
		account := usage.NewAccount("/blue/", usage.Quota{WritesPerSecond: 1})
		_, err := account.BeginPut(prefix + "/pods/shop/web")
		require.NoError(t, err)
		_, err = account.BeginPut(prefix + "/pods/shop/web")
		require.ErrorIs(t, err, usage.ErrTooFast)
		_, err = account.BeginPut(prefix + "/leases/kube-system/kube-scheduler")
		require.NoError(t, err, prefix)
	}
}

func TestCustomResourcesTakeNoRoomFromEvents(t *testing.T) {
	account := usage.NewAccount("/blue/", usage.Quota{})
	for _, key := range []string{
		"/blue/example.com/events/shop/a", "/blue/prod/example.com/events/shop/a", "/blue//registry/example.com/events/shop/a",
	} {
		create(account, key, 1)
		report, _ := account.Report()
		require.Equal(t, report.Bytes, report.ChargedBytes(), key)
	}
}

func TestTenantsNameDecidesNoShare(t *testing.T) {
	for _, prefix := range []string{"/events/", "/leases/", "/blue.example.com/"} {
		account := usage.NewAccount(prefix, usage.Quota{})
		create(account, prefix+"minions/node-1", 1)
		create(account, prefix+"events/shop/web.1", 1)
		report, _ := account.Report()
		require.EqualValues(t, 1, report.Events.Objects, prefix)
		require.Zero(t, report.Leases, prefix)
	}
}
