# Migrations with real peers and the last release, which take too long for `make test`.

LAST_RELEASE := ef6a729
LAST_APISERVER := bin/kube-apiserver-$(LAST_RELEASE)
LAST_COMMAND := bin/spannerstore-$(LAST_RELEASE)
# The sizes at which the last step of a migration is timed.
OBJECTS ?= 10000 100000

MIGRATION_TEST = $(GO) -C apiserver test -vet=off -tags migration,$(KUBE_TAG) -count=1 -timeout 0 -v -exec '$(LOOPBACK_ONLY)' ./e2e

.PHONY: migration bench-migration

migration: bin/spannerstore bench-tools $(LAST_APISERVER) $(LAST_COMMAND) ## Migrate from etcd and kine under load, and share a database with the last release
	$(MIGRATION_TEST) -run '^Test(LiveMigration|ClustersShare|LastRelease|ImportOfTheLast|FollowedImport|OverriddenResourceMoves)' \
		-last-release $(CURDIR)/$(LAST_APISERVER) -last-release-command $(CURDIR)/$(LAST_COMMAND)

# Each run has an emulator of its own, as that slows down with its history.
bench-migration: bin/spannerstore bench-tools ## Time the last step of a migration from etcd and kine, for each of OBJECTS
	@set -e; for objects in $(OBJECTS); do for source in etcd kine; do \
		$(MIGRATION_TEST) -run "^TestLastStep$$/$$source" -objects $$objects; \
	done; done

$(LAST_APISERVER) $(LAST_COMMAND): bin/%-$(LAST_RELEASE):
	rm -rf .run/release-$* && mkdir -p .run/release-$* bin
	git archive $(LAST_RELEASE) | tar -x -C .run/release-$*
	$(MAKE) -C .run/release-$* bin/$* VERSION=$(LAST_RELEASE) GO=$(PLAIN_GO)
	mv .run/release-$*/bin/$* $@
	rm -r .run/release-$*
