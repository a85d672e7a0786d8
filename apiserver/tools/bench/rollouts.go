package main

import (
	"bytes"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/yaml"
)

const (
	replicas = 10
	// podsOfDeployment counts both versions.
	podsOfDeployment = 2 * replicas
	rolloutTimeout   = 5 * time.Minute
)

//go:embed deployment.yaml
var deploymentManifest []byte

// rollouts takes Deployments through their lives: created, rolled to a new version, and deleted.
type rollouts struct {
	client   kubernetes.Interface
	replicas int

	mu sync.Mutex
	// pods has those that exist, by Deployment.
	pods map[string]map[types.UID]*podLife
	took times
}

// times are in milliseconds.
type times struct {
	// startups are from each pod's first event to the one that has it Running.
	startups []float64
	// rollouts are from a Deployment's creation until it has only pods of its second version.
	rollouts []float64
}

type podLife struct {
	version string
	seen    time.Time
	ran     bool
}

func newRollouts(client kubernetes.Interface, pods cache.SharedInformer) (*rollouts, error) {
	r := &rollouts{client: client, replicas: replicas, pods: map[string]map[types.UID]*podLife{}}
	_, err := pods.AddEventHandler(r)
	return r, err
}

// OnAdd implements cache.ResourceEventHandler.
func (r *rollouts) OnAdd(object any, _ bool) { r.OnUpdate(nil, object) }

// OnUpdate implements cache.ResourceEventHandler.
func (r *rollouts) OnUpdate(_, object any) {
	pod := object.(*corev1.Pod)
	r.mu.Lock()
	defer r.mu.Unlock()
	siblings := r.pods[pod.Labels["app"]]
	if siblings[pod.UID] == nil {
		siblings[pod.UID] = &podLife{version: pod.Labels["version"], seen: time.Now()}
	}
	if life := siblings[pod.UID]; !life.ran && pod.Status.Phase == corev1.PodRunning {
		life.ran = true
		r.took.startups = append(r.took.startups, millisecondsSince(life.seen))
	}
}

// OnDelete implements cache.ResourceEventHandler.
func (r *rollouts) OnDelete(object any) {
	if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = missed.Obj
	}
	pod := object.(*corev1.Pod)
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.pods[pod.Labels["app"]], pod.UID)
}

// run returns once every pod is gone again.
func (r *rollouts) run(ctx context.Context, deployments, atOnce int) (took times, err error) {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for range deployments {
		group.Go(func() error { return r.live(groupCtx, "web-"+strings.ToLower(rand.Text()[:8])) })
	}
	if err := group.Wait(); err != nil {
		return took, errors.Join(err, context.Cause(ctx))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	took, r.took = r.took, times{}
	return took, nil
}

func (r *rollouts) live(ctx context.Context, name string) error {
	var deployment appsv1.Deployment
	if err := yaml.UnmarshalStrict(bytes.ReplaceAll(deploymentManifest, []byte("NAME"), []byte(name)), &deployment); err != nil {
		return err
	}
	deployment.Spec.Replicas = new(int32(r.replicas))
	r.mu.Lock()
	r.pods[name] = map[types.UID]*podLife{}
	r.mu.Unlock()

	deployments, started := r.client.AppsV1().Deployments(namespace), time.Now()
	if _, err := deployments.Create(ctx, &deployment, metav1.CreateOptions{}); err != nil {
		return err
	}
	if err := r.await(ctx, name, "v1", r.replicas); err != nil {
		return err
	}
	const roll = `{"spec": {"template": {"metadata": {"labels": {"version": "v2"}}}}}`
	if _, err := deployments.Patch(ctx, name, types.MergePatchType, []byte(roll), metav1.PatchOptions{}); err != nil {
		return err
	}
	if err := r.await(ctx, name, "v2", r.replicas); err != nil {
		return err
	}
	r.mu.Lock()
	r.took.rollouts = append(r.took.rollouts, millisecondsSince(started))
	r.mu.Unlock()
	if err := deployments.Delete(ctx, name, metav1.DeleteOptions{}); err != nil {
		return err
	}
	return r.await(ctx, name, "v2", 0)
}

// await waits until a Deployment has exactly so many pods, all of one version and started.
func (r *rollouts) await(ctx context.Context, name, version string, count int) error {
	err := wait.PollUntilContextTimeout(ctx, pace/4, rolloutTimeout, true, func(context.Context) (bool, error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, life := range r.pods[name] {
			if life.version != version || !life.ran {
				return false, nil
			}
		}
		return len(r.pods[name]) == count, nil
	})
	if err != nil {
		return fmt.Errorf("waiting for %s to have %d pods of %s: %w", name, count, version, err)
	}
	return nil
}
