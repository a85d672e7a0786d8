# The operator's command and its reference, release archives, and the alert rules.

ifndef VERSION
VERSION := $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
endif
# What `make dist` builds for, such as PLATFORMS='linux/amd64 linux/arm64'.
PLATFORMS ?= $(shell $(GO) env GOOS)/$(shell $(GO) env GOARCH)
DIST ?= dist
GZIP_LEVEL ?= 6

COMMAND_LDFLAGS := -s -w -X github.com/spannerstore/spannerstore/cmd/spannerstore/internal/cli.version=$(VERSION)

# In a recipe's loop over $$platform, this builds both binaries into the directory $(1).
BUILD_BINARIES = export GOOS=$${platform%/*} GOARCH=$${platform\#*/}; \
	$(GO) build -buildvcs=false -ldflags '$(COMMAND_LDFLAGS)' -o "$(1)/" ./cmd/spannerstore; \
	$(GO) -C apiserver build -buildvcs=false -ldflags '$(KUBE_LDFLAGS)' -o "$(1)/" ./cmd/kube-apiserver

.PHONY: bin/spannerstore dist lint-alerts reference

build: bin/spannerstore

bin/spannerstore:
	$(GO) build -buildvcs=false -ldflags '$(COMMAND_LDFLAGS)' -o $@ ./cmd/spannerstore

dist: ## Build archives of both binaries into dist/, for PLATFORMS
	@set -eu; mkdir -p '$(DIST)'; dist=$$(cd '$(DIST)' && pwd); archives=; \
	for platform in $(PLATFORMS); do \
		name=spannerstore-$(VERSION)-$${platform%/*}-$${platform#*/}; \
		echo "$(DIST)/$$name.tar.gz"; \
		rm -rf "$$dist/$$name"; mkdir "$$dist/$$name"; \
		$(call BUILD_BINARIES,$$dist/$$name); \
		printf 'spannerstore %s\nkubernetes %s\n' '$(VERSION)' '$(KUBE_VERSION)' >"$$dist/$$name/VERSIONS"; \
		cp -R LICENSE CHANGELOG.md deploy docs "$$dist/$$name/"; \
		tar -C "$$dist" -cf "$$dist/$$name.tar" "$$name"; \
		gzip -f -$(GZIP_LEVEL) "$$dist/$$name.tar"; \
		rm -r "$$dist/$$name"; \
		archives="$$archives $$name.tar.gz"; \
	done; \
	cd "$$dist" && $$(command -v sha256sum || echo shasum -a 256) $$archives >SHA256SUMS

lint: lint-alerts

lint-alerts: ## Check and test the alert rules with promtool
	promtool check rules deploy/alerts.yaml
	promtool test rules deploy/alerts_test.yaml

reference: ## Generate docs/reference.md from the flags and subcommands
	$(GO) test -vet=off -count=1 -run '^TestReferenceIsCurrent$$' ./cmd/spannerstore/internal/cli -write-reference
