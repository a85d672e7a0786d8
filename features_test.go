package spannerstore

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"

	"github.com/spannerstore/spannerstore/internal/testkit"
)

func TestOnlyAnOldEtcdTurnsProgressSupportOff(t *testing.T) {
	shared := feature.DefaultFeatureSupportChecker
	defer func() { feature.DefaultFeatureSupportChecker = shared }()
	for name, test := range map[string]struct {
		before, after etcdOfVersion
		want          bool
	}{
		"no etcd":            {want: true},
		"a new one":          {after: "3.6.0", want: true},
		"an old one, before": {before: "3.5.12"},
		"an old one, after":  {after: "3.4.16"},
	} {
		testkit.InVirtualTime(t, func(t *testing.T) {
			checker := feature.NewDefaultFeatureSupportChecker()
			feature.DefaultFeatureSupportChecker = checker
			meet := func(etcd etcdOfVersion) {
				if etcd != "" {
					checker.CheckClient(t.Context(), etcd, storage.RequestWatchProgress)
					synctest.Wait()
				}
			}
			meet(test.before)
			announceProgressSupport()
			meet(test.after)
			require.Equal(t, test.want, checker.Supports(storage.RequestWatchProgress), name)
		})
	}
}
