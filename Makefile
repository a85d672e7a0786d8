# `make help` lists the targets. More are in mk/.

GO ?= go

# Everything but the race detector builds without cgo, so that binaries are
# static and that builds, tests and linters share one build cache.
export CGO_ENABLED := 0

# kube-apiserver reports the version of the k8s.io/kubernetes that it is built from.
KUBE_VERSION := $(shell awk '$$1 == "k8s.io/kubernetes" { print $$2 }' apiserver/go.mod)
KUBE_VERSION_PARTS := $(subst ., ,$(KUBE_VERSION:v%=%))
KUBE_LDFLAGS := -s -w \
	-X k8s.io/component-base/version.gitVersion=$(KUBE_VERSION) \
	-X k8s.io/component-base/version.gitMajor=$(word 1,$(KUBE_VERSION_PARTS)) \
	-X k8s.io/component-base/version.gitMinor=$(word 2,$(KUBE_VERSION_PARTS))

APISERVER_COMMANDS := bin/kube-apiserver bin/local-cluster bin/conformance
LOOPBACK_ONLY := $(CURDIR)/apiserver/hack/loopback-only

.DEFAULT_GOAL := build
# Go decides what is out of date, so the binaries are phony too.
.PHONY: build run test test-library test-apiserver lint clean help $(APISERVER_COMMANDS)

build: bin/kube-apiserver ## Build the binaries into bin/

$(APISERVER_COMMANDS): bin/%:
	$(GO) -C apiserver build -buildvcs=false -ldflags '$(KUBE_LDFLAGS)' -o ../$@ ./cmd/$*

run: bin/kube-apiserver bin/local-cluster ## Run an apiserver on the emulator; FLAGS adds apiserver flags
	@exec bin/local-cluster -- $(FLAGS)

test: test-library test-apiserver ## Run the tests of both modules

# The race detector makes these about seven times slower. It gets some of the
# simulation's seeds here, and hundreds in `make soak`.
LONG_SIMULATIONS := ^Test(Simulation|Scale|ClusterMix)

test-library: ## Run the library's tests
	CGO_ENABLED=1 $(GO) test -race -vet=off -timeout 30m -skip '$(LONG_SIMULATIONS)' ./...
	CGO_ENABLED=1 $(GO) test -race -vet=off -timeout 30m -run '^TestSimulation$$' ./test -seeds 25
	$(GO) test -vet=off -timeout 30m -run '$(LONG_SIMULATIONS)' ./test

# The tests run a binary, which Go's test cache knows nothing of: hence -count.
test-apiserver: bin/kube-apiserver ## Run the end-to-end tests
	$(GO) -C apiserver test -vet=off -count=1 -timeout 30m -exec '$(LOOPBACK_ONLY)' ./...

lint: ## Run go vet, golangci-lint and apidiff on both modules
	$(GO) vet ./...
	$(GO) -C apiserver vet ./...
	golangci-lint run ./...
	cd apiserver && golangci-lint run ./...

clean: ## Remove what the other targets wrote
	rm -rf bin dist .run

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

include $(wildcard mk/*.mk)
