package options

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
)

// Every check is in one of upstream's groups, so that a probe that says
// ?exclude=etcd goes on excluding all storage.
const (
	livenessGroup  = "etcd"
	readinessGroup = "etcd-readiness"
)

// addHealthChecks adds to upstream's checks, which already reach the main
// database through its endpoint but cannot see a stalled watch.
func (s *Storage) addHealthChecks(c *server.Config) error {
	if s.etcd.SkipHealthEndpoints {
		return nil
	}
	// The configurations of a chain of servers are shallow copies of each other.
	c.HealthzChecks, c.LivezChecks, c.ReadyzChecks = slices.Clip(c.HealthzChecks), slices.Clip(c.LivezChecks), slices.Clip(c.ReadyzChecks)

	liveTimeout := cmp.Or(s.etcd.StorageConfig.HealthcheckTimeout, storagebackend.DefaultHealthcheckTimeout)
	readyTimeout := cmp.Or(s.etcd.StorageConfig.ReadycheckTimeout, storagebackend.DefaultReadinessTimeout)
	c.AddReadyzChecks(check("spanner-readiness", readinessGroup, throttled(s.main().backend.Ready, readyTimeout)))

	added := map[string]int{}
	add := func(kind string, live, ready func() error) {
		c.AddHealthChecks(check(fmt.Sprintf("%s-override-%d", kind, added[kind]), livenessGroup, live))
		c.AddReadyzChecks(check(fmt.Sprintf("%s-override-readiness-%d", kind, added[kind]), readinessGroup, ready))
		added[kind]++
	}
	for _, location := range s.locations[1:] {
		if backend := location.backend; backend != nil {
			add("spanner", throttled(backend.Ping, liveTimeout), throttled(backend.Ready, readyTimeout))
			continue
		}
		live, err := factory.CreateHealthCheck(location.etcd, c.DrainedNotify())
		if err != nil {
			return err
		}
		ready, err := factory.CreateReadyCheck(location.etcd, c.DrainedNotify())
		if err != nil {
			return err
		}
		add("etcd", live, ready)
	}
	return nil
}

func check(name, group string, probe func() error) healthz.HealthChecker {
	return healthz.NamedGroupedCheck(name, group, func(*http.Request) error { return probe() })
}

// throttled repeats probe's last result for half its timeout. The health
// endpoints are open to anyone, who must not be able to load Spanner with them.
func throttled(probe func(context.Context) error, timeout time.Duration) func() error {
	var (
		mu   sync.Mutex
		last error
	)
	due := rate.Sometimes{Interval: timeout / 2}
	return func() error {
		mu.Lock()
		defer mu.Unlock()
		due.Do(func() {
			ctx, cancel := context.WithTimeout(context.Background(), timeout)
			defer cancel()
			last = probe(ctx)
		})
		return last
	}
}
