# The exported API, compared with the last release's. That is kept in testdata/api
# in apidiff's own format, so a shallow clone or an archive can be checked too.

APIDIFF := $(GO) run golang.org/x/exp/cmd/apidiff@v0.0.0-20260410095643-746e56fc9e2f
PUBLIC_PACKAGES := . options spannertest apiserver
# The checkout that `make api-baseline` records.
RELEASE ?= .

# In a recipe's loop over $$package, this is that package's file.
API_FILE = $(CURDIR)/testdata/api/$$(echo $$package | sed 's/^\.$$/spannerstore/').export.gz

.PHONY: lint-api api-baseline

lint: lint-api

# apidiff exits with 0 whatever it finds.
lint-api: ## Check that a program written against the last release still compiles
	@set -eu; released=$$(mktemp); trap 'rm "$$released"' EXIT; \
	for package in $(PUBLIC_PACKAGES); do \
		echo "apidiff $$package"; \
		gzip -dc "$(API_FILE)" >"$$released"; \
		broken=$$(cd $$package && $(APIDIFF) -incompatible "$$released" .); \
		if [ -n "$$broken" ]; then echo "$$broken" >&2; exit 1; fi; \
	done

api-baseline: ## Record the API of the checkout in RELEASE as the last release's
	@set -eu; exported=$$(mktemp); trap 'rm "$$exported"' EXIT; mkdir -p testdata/api; \
	for package in $(PUBLIC_PACKAGES); do \
		(cd '$(RELEASE)'/$$package && $(APIDIFF) -w "$$exported" .); \
		gzip -9n <"$$exported" >"$(API_FILE)"; \
	done
