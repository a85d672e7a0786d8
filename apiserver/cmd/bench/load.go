package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	namespace    = metav1.NamespaceDefault
	payloadBytes = 2048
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
