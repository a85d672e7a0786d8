# The long checks that stay out of `make test`.

# The simulation gets a quarter of the time, the fault proxy half, and killed apiservers a quarter.
SOAK_MINUTES ?= 20
FUZZ_TIME ?= 30s

.PHONY: soak fuzz test-lives

test-lives: ## Compare 300 random sequences of life-cycle commands with their model
	$(GO) test -vet=off -count=1 -timeout 0 -v -run '^TestRandomLives$$' ./cmd/spannerstore/internal/cli -life-seeds 300

soak: bin/kube-apiserver ## Run the simulation and the fault tests for SOAK_MINUTES
	SPANNERSTORE_SOAK=$$((15 * $(SOAK_MINUTES)))s CGO_ENABLED=1 $(GO) test -race -vet=off -count=1 -timeout 0 -v -run '^TestSimulation$$' ./test
	SPANNERSTORE_SOAK=$$((30 * $(SOAK_MINUTES)))s CGO_ENABLED=1 $(GO) test -race -vet=off -count=1 -timeout 0 -v -run '^TestFaults$$' ./test
	SPANNERSTORE_SOAK=$$((15 * $(SOAK_MINUTES)))s $(GO) -C apiserver test -vet=off -count=1 -timeout 0 -v -exec '$(LOOPBACK_ONLY)' -run '^TestKillAndFreezeUnderLoad$$' ./e2e

fuzz: ## Run each fuzz test for FUZZ_TIME
	@set -e; grep -ro --include='*_test.go' '^func Fuzz\w*' . | while IFS=': ' read -r file _ name; do \
		$(GO) test -vet=off -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZ_TIME) "$$(dirname "$$file")"; \
	done
