.PHONY: conformance bin/e2e.test bin/kube-controller-manager

conformance: bin/kube-apiserver bin/kube-controller-manager bin/e2e.test bin/conformance ## Run the Kubernetes conformance specs that need no kubelet; FLAGS adds e2e.test flags
	$(LOOPBACK_ONLY) bin/conformance -- $(FLAGS)

bin/kube-controller-manager:
	$(GO) -C apiserver build -ldflags '$(KUBE_LDFLAGS)' -o ../$@ k8s.io/kubernetes/cmd/kube-controller-manager

bin/e2e.test:
	$(GO) -C apiserver test -c -vet=off -ldflags '$(KUBE_LDFLAGS)' -o ../$@ k8s.io/kubernetes/test/e2e
