package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/spannerstore/spannerstore/apiserver/internal/local"
)

const (
	// observation is the period of an apiserver's slowest routine, the count of each resource.
	observation = time.Minute
	// eventTTLFlag brings the deletion of a pod's Events into the measurement of its life.
	eventTTLFlag = "--event-ttl=15s"
	// Fewer Deployments at once than the benchmark has leave the processors room for the proxy.
	sizingAtOnce = 4
)

// costs are what one apiserver asks of Spanner.
type costs struct {
	// idleSecond is of a control plane with no nodes.
	idleSecond tally
	// nodeSecond is what a node adds by renewing its lease.
	nodeSecond tally
	nodeStatus tally
	// podLife includes the pod's Events, and its share of its Deployment's writes.
	podLife tally
}

// measureCosts runs the cluster benchmark's work one part at a time, and takes from each what went on before it.
func measureCosts(ctx context.Context, s settings, dir string, _ samples) (err error) {
	credentials, err := local.NewCredentials(dir)
	if err != nil {
		return err
	}
	store, err := startCountedFake(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.stop()) }()
	meter := startMeter(store.proxy)
	store.flags[0] = append(store.flags[0], eventTTLFlag)
	servers, err := startServers(ctx, s.binaries, dir, credentials, store, 1)
	if err != nil {
		return err
	}
	defer servers.kill()
	c, err := startCluster(ctx, servers)
	if err != nil {
		return err
	}
	defer c.stop()
	measured, err := (&sizingRun{cluster: c, server: servers[0], meter: meter}).measure()
	if err != nil {
		return err
	}
	measured.print(os.Stdout)
	if s.mixPath == "" {
		return nil
	}
	return measured.writeMix(s.mixPath)
}

type sizingRun struct {
	*cluster

	server *server
	meter  *meter
	// background is what passes in a second with no work.
	background tally
}

func (r *sizingRun) measure() (c costs, err error) {
	if c.idleSecond, err = r.observe(0); err != nil {
		return c, err
	}
	if r.background, err = r.observe(clusterNodes); err != nil {
		return c, err
	}
	c.nodeSecond = r.background.plus(-1, c.idleSecond).per(clusterNodes)
	if c.nodeStatus, err = r.costOfEach(clusterNodes, r.reportStatuses); err != nil {
		return c, err
	}
	c.podLife, err = r.costOfEach(deploymentsInRound*podsOfDeployment, func() error {
		_, err := r.run(r.Lost, deploymentsInRound, sizingAtOnce)
		return err
	})
	return c, err
}

// observe adds nodes, and returns a second of what follows.
func (r *sizingRun) observe(nodes int) (tally, error) {
	if err := r.AddNodes(&r.server.config, nodes); err != nil {
		return nil, err
	}
	if err := r.settle(); err != nil {
		return nil, err
	}
	before := r.meter.read()
	pause(r.Lost, observation)
	return r.meter.read().plus(-1, before).per(observation.Seconds()), context.Cause(r.Lost)
}

func (r *sizingRun) costOfEach(count int, work func() error) (tally, error) {
	before, started := r.meter.read(), time.Now()
	if err := work(); err != nil {
		return nil, err
	}
	if err := r.settle(); err != nil {
		return nil, err
	}
	cost := r.meter.read().plus(-1, before).plus(-time.Since(started).Seconds(), r.background)
	if cost[cell{commits, calls}] <= 0 {
		return nil, errors.New("there were fewer commits with the work than without it: the machine is too busy to count on")
	}
	return cost.per(float64(count)), nil
}

// settle waits for the controllers' last Events, and for their expiry.
func (r *sizingRun) settle() error {
	const lastEvents = 6 * time.Second
	return wait.PollUntilContextTimeout(r.Lost, lastEvents, rolloutTimeout, false, func(context.Context) (bool, error) {
		return r.meter.count("events") == 0, nil
	})
}

// reportStatuses does for each node what its kubelet does every five minutes.
func (r *sizingRun) reportStatuses() error {
	for i := range clusterNodes {
		heartbeat := fmt.Appendf(nil, `{"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": %q}]}}`, time.Now().Format(time.RFC3339))
		if _, err := r.server.core.Nodes().Patch(r.Lost, local.NodeName(i), types.StrategicMergePatchType, heartbeat, metav1.PatchOptions{}, "status"); err != nil {
			return err
		}
	}
	return nil
}
