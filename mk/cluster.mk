# Whole clusters: upstream's components, built from their modules, and its conformance specs.

NODES ?= 100
COMPONENTS := bin/kube-controller-manager bin/kube-scheduler bin/kwok

.PHONY: cluster conformance conformance-nodes bin/e2e.test bin/ginkgo bin/kubeadm $(COMPONENTS)

cluster: bin/kube-apiserver bin/local-cluster $(COMPONENTS) ## Run a whole cluster on the emulator, with NODES fake nodes; FLAGS adds apiserver flags
	@exec bin/local-cluster -nodes '$(NODES)' -- $(FLAGS)

conformance: bin/kube-apiserver bin/kube-controller-manager bin/e2e.test bin/conformance ## Run the Kubernetes conformance specs that need no node; FLAGS adds e2e.test flags
	$(LOOPBACK_ONLY) bin/conformance -- $(FLAGS)

conformance-nodes: bin/kube-apiserver $(COMPONENTS) bin/e2e.test bin/ginkgo bin/conformance ## Run every conformance spec that passes on etcd with fake nodes
	$(LOOPBACK_ONLY) bin/conformance -specs nodes -processes 12 -dir .run/conformance-nodes -- $(FLAGS)

bin/kube-controller-manager bin/kube-scheduler bin/kubeadm: bin/%:
	$(GO) -C apiserver build -ldflags '$(KUBE_LDFLAGS)' -o ../$@ k8s.io/kubernetes/cmd/$*

# KWOK does not work with a newer client-go, and needs none.
bin/kwok:
	$(PLAIN_GO) -C apiserver build -ldflags '-s -w' -o ../$@ sigs.k8s.io/kwok/cmd/kwok

bin/ginkgo:
	$(GO) -C apiserver build -o ../$@ github.com/onsi/ginkgo/v2/ginkgo

bin/e2e.test:
	$(GO) -C apiserver test -c -vet=off -ldflags '$(KUBE_LDFLAGS)' -o ../$@ k8s.io/kubernetes/test/e2e
