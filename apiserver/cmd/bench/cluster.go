package main

import (
	"context"
	"errors"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	coordinationinformers "k8s.io/client-go/informers/coordination/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

const (
	clusterNodes       = 500
	deploymentsInRound = 20
	deploymentsAtOnce  = 10
)

// componentFlags let the storage and the processors set the pace, which the default of 20 calls a second would hide.
var componentFlags = []string{"--leader-elect", "--kube-api-qps=1000", "--kube-api-burst=1000"}

// cluster is upstream's components, and the benchmark's own view of their work.
type cluster struct {
	*local.Components
	*rollouts

	informers informers.SharedInformerFactory
	// longestPause is between two renewals of a leader's lease. A leader that cannot renew
	// for 10 s exits, which fails the case.
	longestPause time.Duration
	pauseMu      sync.Mutex
}

// startCluster gives the controllers to the first server, and the scheduler, the nodes and the
// benchmark's clients to the last. With two, each step of a pod's life crosses between them.
func startCluster(ctx context.Context, servers []*server) (c *cluster, err error) {
	first, last := &servers[0].config, &servers[len(servers)-1].config
	config := last.RESTConfig()
	config.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	c = &cluster{Components: local.NewComponents(ctx), informers: informers.NewSharedInformerFactory(client, 0)}
	leaders := c.informers.InformerFor(&coordinationv1.Lease{}, func(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		return coordinationinformers.NewLeaseInformer(client, metav1.NamespaceSystem, resync, nil)
	})
	_, leadersErr := leaders.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(old, renewed any) {
		c.noteRenewal(old.(*coordinationv1.Lease), renewed.(*coordinationv1.Lease))
	}})
	c.rollouts, err = newRollouts(client, c.informers.Core().V1().Pods().Informer())
	c.informers.Start(c.Lost.Done())
	err = errors.Join(err, leadersErr, c.StartControllerManager(first, componentFlags...), c.StartScheduler(last, componentFlags...), c.StartKWOK(last))
	if err != nil {
		c.stop()
		return nil, err
	}
	return c, nil
}

func (c *cluster) stop() {
	c.Kill()
	c.informers.Shutdown()
}

func (c *cluster) noteRenewal(old, renewed *coordinationv1.Lease) {
	if old.Name != "kube-controller-manager" && old.Name != "kube-scheduler" {
		return
	}
	c.pauseMu.Lock()
	defer c.pauseMu.Unlock()
	c.longestPause = max(c.longestPause, renewed.Spec.RenewTime.Sub(old.Spec.RenewTime.Time))
}

// clusterFigures are those of one arrangement of apiservers.
type clusterFigures struct{ pods, calls, startup, leasePause figure }

func newClusterFigures(apiservers string) clusterFigures {
	return clusterFigures{
		pods:       figure{label: "Pods/s, " + apiservers, decimals: 1, moreIsBetter: true},
		calls:      figure{label: "Slowest kind of API call, " + apiservers + ", p99 ms"},
		startup:    figure{label: "Pod created to Running, " + apiservers + ", p99 ms"},
		leasePause: figure{label: "Longest pause between a leader's renewals, " + apiservers + ", s", decimals: 1},
	}
}

func podLives(figures *clusterFigures, apiservers int) func(context.Context, pair, int, samples) error {
	return func(ctx context.Context, both pair, rounds int, measured samples) error {
		servers := both.keep(apiservers)
		c, err := startCluster(ctx, servers)
		if err != nil {
			return err
		}
		defer c.stop()
		if err := c.AddNodes(&servers[0].config, clusterNodes); err != nil {
			return err
		}
		if _, err := c.run(c.Lost, deploymentsAtOnce/2, deploymentsAtOnce); err != nil {
			return err
		}
		for range rounds {
			before, err := callDurations(ctx, servers)
			if err != nil {
				return err
			}
			started := time.Now()
			startups, err := c.run(c.Lost, deploymentsInRound, deploymentsAtOnce)
			if err != nil {
				return err
			}
			measured.add(&figures.pods, deploymentsInRound*podsOfDeployment/time.Since(started).Seconds())
			measured.add(&figures.startup, percentile(startups, 99))
			after, err := callDurations(ctx, servers)
			if err != nil {
				return err
			}
			measured.add(&figures.calls, 1000*after.slowestP99Since(before))
		}
		c.pauseMu.Lock()
		defer c.pauseMu.Unlock()
		measured.add(&figures.leasePause, c.longestPause.Seconds())
		return nil
	}
}
