package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	namespace    = metav1.NamespaceDefault
	payloadBytes = 2048

	manyClients = 64
	// The sizes of one round. They are counts, so that every store does the same work.
	concurrentCreates = 2000
	loneCreates       = 400
)

// newConfigMap has a random name and random data, which no store can compress away.
func newConfigMap() *corev1.ConfigMap {
	random := make([]byte, base64.StdEncoding.DecodedLen(payloadBytes))
	_, _ = rand.Read(random) // It never fails.
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "bench-" + strings.ToLower(rand.Text())},
		Data:       map[string]string{"payload": base64.StdEncoding.EncodeToString(random)},
	}
}

func (s *server) create(ctx context.Context, object *corev1.ConfigMap) (*corev1.ConfigMap, error) {
	return s.core.ConfigMaps(namespace).Create(ctx, object, metav1.CreateOptions{})
}

// createMany deals the clients out to servers. Each sends its next create when it has a reply.
func createMany(ctx context.Context, servers []*server, clients, objects int) error {
	group, ctx := errgroup.WithContext(ctx)
	var sent atomic.Int64
	for client := range clients {
		group.Go(func() error {
			for sent.Add(1) <= int64(objects) {
				if _, err := servers[client%len(servers)].create(ctx, newConfigMap()); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func createRate(rate *figure, apiservers, clients, objects int) round {
	return func(ctx context.Context, servers controlPlane, measured samples) error {
		if err := createMany(ctx, servers[:apiservers], clients, objects/4); err != nil {
			return fmt.Errorf("warming up: %w", err)
		}
		started := time.Now()
		err := createMany(ctx, servers[:apiservers], clients, objects)
		measured[rate] = float64(objects) / time.Since(started).Seconds()
		return err
	}
}
