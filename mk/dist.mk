# The operator's command, release archives, and the files in deploy/.

ifndef VERSION
VERSION := $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
endif
# What `make dist` builds for, such as PLATFORMS='linux/amd64 linux/arm64'.
PLATFORMS ?= $(shell $(GO) env GOOS)/$(shell $(GO) env GOARCH)
DIST ?= dist
GZIP_LEVEL ?= 6

COMMAND_LDFLAGS := -s -w -X github.com/spannerstore/spannerstore/cmd/spannerstore/internal/cli.version=$(VERSION)

.PHONY: bin/spannerstore dist lint-alerts

build: bin/spannerstore

bin/spannerstore:
	$(GO) build -buildvcs=false -ldflags '$(COMMAND_LDFLAGS)' -o $@ ./cmd/spannerstore

dist: ## Build archives of both binaries into dist/, for PLATFORMS
	@set -eu; mkdir -p '$(DIST)'; dist=$$(cd '$(DIST)' && pwd); archives=; \
	for platform in $(PLATFORMS); do \
		export GOOS=$${platform%/*} GOARCH=$${platform#*/}; \
		name=spannerstore-$(VERSION)-$$GOOS-$$GOARCH; \
		echo "$(DIST)/$$name.tar.gz"; \
		rm -rf "$$dist/$$name"; mkdir "$$dist/$$name"; \
		$(GO) build -buildvcs=false -ldflags '$(COMMAND_LDFLAGS)' -o "$$dist/$$name/" ./cmd/spannerstore; \
		$(GO) -C apiserver build -buildvcs=false -ldflags '$(KUBE_LDFLAGS)' -o "$$dist/$$name/" ./cmd/kube-apiserver; \
		printf 'spannerstore %s\nkubernetes %s\n' '$(VERSION)' '$(KUBE_VERSION)' >"$$dist/$$name/VERSIONS"; \
		cp -R LICENSE deploy docs "$$dist/$$name/"; \
		tar -C "$$dist" -cf "$$dist/$$name.tar" "$$name"; \
		gzip -f -$(GZIP_LEVEL) "$$dist/$$name.tar"; \
		rm -r "$$dist/$$name"; \
		archives="$$archives $$name.tar.gz"; \
	done; \
	cd "$$dist" && sha256sum $$archives >SHA256SUMS

lint: lint-alerts

lint-alerts: ## Check and test the alert rules with promtool
	promtool check rules deploy/alerts.yaml
	promtool test rules deploy/alerts_test.yaml
