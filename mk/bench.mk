# The options of kine's own releases that bear on SQLite's speed.
KINE_TAGS := sqlite_unlock_notify,sqlite_stat4,sqlite_vtable,sqlite_dbstat

RATE ?= 13000
DURATION ?= 10s
SERVERS ?= 5

.PHONY: bench bench-cluster bench-start bench-rollouts sizing bench-library scale bench-tools bin/bench bin/bare-store bin/etcd bin/kine

bench: bin/kube-apiserver bin/spannerstore bin/bench bench-tools ## Compare with etcd and kine through real apiservers; FLAGS adds flags of bin/bench
	bin/bench $(FLAGS)

CLUSTER_BINARIES := bin/kube-apiserver bin/kube-controller-manager bin/kube-scheduler bin/kwok bin/bench

bench-cluster: $(CLUSTER_BINARIES) bin/spannerstore bench-tools ## Compare with etcd and kine under a cluster of 500 fake nodes
	$(LOOPBACK_ONLY) bin/bench -cases '^cluster' $(FLAGS)

bench-start: bin/kube-apiserver bin/spannerstore bin/bench bin/etcd ## Compare with etcd the start of an apiserver on 200,000 objects
	$(LOOPBACK_ONLY) bin/bench -cases '^start' -backends spanner,endpoint,etcd $(FLAGS)

bench-rollouts: $(CLUSTER_BINARIES) bin/spannerstore bin/etcd ## Compare conflicts and the time of a rollout with etcd's, on the fake with production's latencies
	$(LOOPBACK_ONLY) bin/bench -cases '^rollouts' -backends spanner,endpoint,etcd,etcd-3 -rounds 3 $(FLAGS)

sizing: $(CLUSTER_BINARIES) ## Count what nodes and pods ask of Spanner, and estimate an instance from it
	$(LOOPBACK_ONLY) bin/bench -cases '^sizing' -mix testdata/cluster-mix.json $(FLAGS)

bench-library: ## Run the Go benchmarks, with allocations
	$(GO) test -vet=off -timeout 0 -run '^$$' -bench '^BenchmarkEvents$$' -cpu 1 .
	$(GO) test -vet=off -timeout 0 -run '^$$' -bench '^Benchmark(LargeReads|Upstream)' -benchmem ./test

scale: ## Simulate load, slow streams and hung calls, and RATE writes/s; it fails on a missed bound
	$(GO) test -vet=off -timeout 0 -count=1 -v -run '^TestScale' ./test -scale-rate $(RATE) -scale-time $(DURATION) -scale-servers $(SERVERS) -bulk-rows 400000 -overload-units 1000
	@set -e; for flags in '5000' '5000 -mix-commit 24ms' '130000 -mix-servers 10' '130000 -mix-servers 10 -mix-commit 24ms' \
		'130000 -mix-servers 10 -mix-commit 24ms -mix-without events'; do \
		$(GO) test -vet=off -timeout 0 -count=1 -v -run '^TestClusterMix$$' ./test -scale-time 2s -mix-nodes $$flags; \
	done

bench-tools: bin/etcd bin/kine bin/bare-store ## Build bin/etcd, bin/kine and bin/bare-store

bin/bench bin/bare-store: bin/%:
	$(GO) -C apiserver build -buildvcs=false -o ../$@ ./tools/$*

# kine's SQLite needs cgo. etcd is built the same way, to share compiled packages with it.
bin/etcd:
	CGO_ENABLED=1 $(PLAIN_GO) -C tools/peers build -buildvcs=false -o ../../$@ go.etcd.io/etcd/server/v3

bin/kine:
	CGO_ENABLED=1 $(PLAIN_GO) -C tools/peers build -buildvcs=false -tags $(KINE_TAGS) -o ../../$@ github.com/k3s-io/kine
