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

// startCluster gives the controllers to the first server, the scheduler to the next, and the nodes and
// the benchmark's clients to the last. With several, each step of a pod's life crosses between them.
func startCluster(ctx context.Context, servers controlPlane) (c *cluster, err error) {
	first, next, last := &servers[0].config, &servers[len(servers)/2].config, &servers[len(servers)-1].config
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
	err = errors.Join(err, leadersErr, c.StartControllerManager(first, componentFlags...), c.StartScheduler(next, componentFlags...), c.StartKWOK(last))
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
