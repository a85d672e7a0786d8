# The checks of one minor of Kubernetes, such as `make test-kubernetes KUBERNETES=1.38`.

# These packages import k8s.io/apiserver's storage, and so can differ between minors.
KUBE_PACKAGES := . ./options ./examples/... ./internal/testkit/pods $(if $(KUBE_TAG),./$(KUBE_MODULE))
KUBE_LINTER := bin/lint-$(KUBERNETES)/golangci-lint

.PHONY: test-kubernetes lint-kubernetes download-kubernetes

test-kubernetes: ## Run the storage suite and the end-to-end tests against the minor that KUBERNETES names
	$(MAKE) bin/kube-apiserver-$(DEFAULT_KUBERNETES) KUBERNETES=$(DEFAULT_KUBERNETES)
	$(GO) test -vet=off -timeout 30m $(KUBE_PACKAGES)
	$(GO) test -vet=off -run '^TestEveryUpstreamTestIsRun$$' ./test
	$(MAKE) test-apiserver

# golangci-lint compiles the packages, and has the checks of go vet.
lint-kubernetes: $(KUBE_LINTER) ## Compile and lint the library, and its tests, for the minor that KUBERNETES names
	$(KUBE_ENV) $(KUBE_LINTER) run --build-tags '$(KUBE_TAG)' $(KUBE_PACKAGES)

# This fetches the toolchain and the modules that lint-kubernetes compiles.
download-kubernetes:
	$(GO) list -deps -test $(KUBE_PACKAGES) >/dev/null

# golangci-lint reads no Go that is newer than the one that built it.
$(KUBE_LINTER):
	GOBIN=$(CURDIR)/$(@D) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.16.0
