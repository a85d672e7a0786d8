package local

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	nodestages "sigs.k8s.io/kwok/kustomize/stage/node/fast"
	heartbeatstages "sigs.k8s.io/kwok/kustomize/stage/node/heartbeat-with-lease"
	podstages "sigs.k8s.io/kwok/kustomize/stage/pod/fast"
)

// MaxNodes is upstream's limit for a cluster.
const MaxNodes = 5000

// imagesOnNode is how many a node that has worked for a while reports. They are most of its object.
const imagesOnNode = 25

//go:embed kubelet.yaml
var kubeletStages string

// StartKWOK starts the process that stands in for every node's kubelet.
func (c *Components) StartKWOK(on *APIServer) error {
	stages := filepath.Join(on.dir(), "kwok-stages.yaml")
	err := os.WriteFile(stages, []byte(strings.Join([]string{
		nodestages.DefaultNodeInit, heartbeatstages.DefaultNodeHeartbeatWithLease,
		podstages.DefaultPodReady, podstages.DefaultPodComplete, podstages.DefaultPodDelete, kubeletStages,
	}, "\n---\n")), 0o600)
	if err != nil {
		return err
	}
	// A lease is renewed after a quarter of its duration: every 10 s, as by a kubelet.
	return c.start(on, "kwok", []string{"--config=" + stages, "--manage-all-nodes", "--node-lease-duration-seconds=40", "--cidr=198.18.0.0/16"})
}

// StartAll starts the controller manager, the scheduler and KWOK, and returns once so many nodes can take pods.
func (c *Components) StartAll(on *APIServer, nodes int) error {
	if err := c.StartControllerManager(on); err != nil {
		return err
	}
	if err := c.StartScheduler(on); err != nil {
		return err
	}
	if err := c.StartKWOK(on); err != nil {
		return err
	}
	return c.AddNodes(on, nodes)
}

// AddNodes creates a cluster's nodes, and waits until all can take pods. That needs KWOK and the controller manager.
func (c *Components) AddNodes(on *APIServer, count int) error {
	client, err := corev1client.NewForConfig(on.RESTConfig())
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(c.Lost)
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error {
			_, err := client.Nodes().Create(ctx, fakeNode(i), metav1.CreateOptions{})
			return err
		})
	}
	if err = group.Wait(); err == nil {
		err = awaitNodes(c.Lost, client, readyTimeout+time.Duration(count)*time.Second)
	}
	if c.Lost.Err() != nil {
		return context.Cause(c.Lost)
	}
	return err
}

func awaitNodes(ctx context.Context, client corev1client.CoreV1Interface, timeout time.Duration) error {
	err := wait.PollUntilContextTimeout(ctx, time.Second, timeout, true, func(ctx context.Context) (bool, error) {
		// No pod is admitted before the controllers have made its service account.
		if _, err := client.ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{}); err != nil {
			return false, nil //nolint:nilerr // It is asked for again.
		}
		nodes, err := client.Nodes().List(ctx, metav1.ListOptions{})
		return err == nil && !slices.ContainsFunc(nodes.Items, func(node corev1.Node) bool { return len(node.Spec.Taints) > 0 }), err
	})
	if err != nil {
		return fmt.Errorf("waiting for the nodes to be ready: %w", err)
	}
	return nil
}

// NodeName returns the name of a fake node.
func NodeName(i int) string { return fmt.Sprintf("node-%04d", i) }

// fakeNode has an address from the range that is reserved for benchmarks, as its pods have.
func fakeNode(i int) *corev1.Node {
	name := NodeName(i)
	capacity := corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse("32"), corev1.ResourceMemory: resource.MustParse("128Gi"),
		corev1.ResourceEphemeralStorage: resource.MustParse("100Gi"), corev1.ResourcePods: resource.MustParse("110"),
	}
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{
			corev1.LabelHostname: name, corev1.LabelOSStable: "linux", corev1.LabelArchStable: "amd64",
			corev1.LabelTopologyRegion: "region", corev1.LabelTopologyZone: fmt.Sprint("zone-", i%3), corev1.LabelInstanceTypeStable: "fake",
		}},
		Status: corev1.NodeStatus{Capacity: capacity, Allocatable: capacity, Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("198.19.%d.%d", i/250, i%250+1)}, {Type: corev1.NodeHostName, Address: name},
		}},
	}
	for n := range imagesOnNode {
		image := fmt.Sprint("images.example.com/platform/service-", n)
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{
			Names: []string{fmt.Sprintf("%s@sha256:%x", image, sha256.Sum256([]byte(image))), image + ":v1.0.0"}, SizeBytes: 100 << 20,
		})
	}
	return node
}
