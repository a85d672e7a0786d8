//go:build tools

package main

// These imports keep the dependencies of upstream's binaries in go.mod. The
// build tag keeps them out of every other build.
import (
	_ "github.com/onsi/ginkgo/v2/ginkgo/run"
	_ "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	_ "k8s.io/kubernetes/cmd/kube-scheduler/app"
	_ "k8s.io/kubernetes/cmd/kubeadm/app"
	_ "k8s.io/kubernetes/test/e2e"
	_ "sigs.k8s.io/kwok/pkg/kwok/cmd"
)
