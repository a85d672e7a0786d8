package engine

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLeasesAreToldFromNamesThatEndAlike(t *testing.T) {
	for key, want := range map[string]bool{
		"/registry/leases/kube-system/kube-scheduler":             true,
		"/registry/masterleases/10.0.0.1":                         true,
		"/registry/helm.toolkit.fluxcd.io/helmreleases/apps/shop": false,
		"/registry/pods/leases/web":                               false,
		"/leases/registry/pods/shop/web":                          false,
		"/registry/pods/releases/web":                             false,
	} {
		require.Equal(t, want, isLease(key), key)
	}
}
