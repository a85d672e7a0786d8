//go:build tools

package kubernetes138

// These keep the dependencies of what the Makefile builds in go.mod.
import (
	_ "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	_ "k8s.io/kubernetes/cmd/kube-scheduler/app"

	_ "github.com/spannerstore/spannerstore/apiserver"
)
