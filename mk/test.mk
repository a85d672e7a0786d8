# `make test`. Its parts run side by side, since many tests spend their time waiting.
# Upstream's storage tests and real apiservers have deadlines on the wall clock, so they
# get the processors first. The simulations run in virtual time, and take what is left.

RACE_TEST := env CGO_ENABLED=1 $(GO) test -race -vet=off -timeout 30m
# Virtual time costs least on one processor.
PLAIN_TEST := $(GO) test -vet=off -timeout 30m -cpu 1
# The race detector makes these about seven times slower. It gets some of the
# simulation's seeds here, and hundreds in `make soak`.
LONG_SIMULATIONS := ^Test(Simulation|Scale|ClusterMix)

SIMULATIONS := test-seeds test-seeds-with-race test-at-scale

.PHONY: test test-library test-apiserver test-with-deadlines test-store test-packages $(SIMULATIONS)

test: bin/kube-apiserver ## Run the tests of both modules
	$(MAKE) --jobs --output-sync test-with-deadlines test-packages $(SIMULATIONS)

test-library: test-store test-packages $(SIMULATIONS) ## Run the library's tests

# The tests run a binary, which Go's test cache knows nothing of: hence -count.
# With fewer collections, apiservers start sooner.
test-apiserver: bin/kube-apiserver ## Run the end-to-end tests
	GOGC=400 $(GO) -C apiserver test -vet=off -count=1 -timeout 30m -exec '$(LOOPBACK_ONLY)' ./...

test-with-deadlines: test-store
	$(MAKE) test-apiserver

test-store:
	$(RACE_TEST) .

# ./test takes longest, so it starts first.
test-packages:
	nice -n 5 $(RACE_TEST) -skip '$(LONG_SIMULATIONS)' $$($(GO) list ./test ./... | grep -Fvx "$$($(GO) list .)")

test-seeds:
	nice -n 19 $(PLAIN_TEST) -run '^TestSimulation$$' ./test

test-seeds-with-race:
	nice -n 19 $(RACE_TEST) -run '^TestSimulation$$' ./test -seeds 25

test-at-scale:
	nice -n 19 $(PLAIN_TEST) -run '$(LONG_SIMULATIONS)' -skip '^TestSimulation$$' ./test
