.PHONY: test-restore

test-restore: bin/kube-apiserver bin/spannerstore bin/kube-controller-manager bin/kube-scheduler bin/kwok ## Delete and restore namespaces under real controllers
	$(GO) -C apiserver test -vet=off -count=1 -v -timeout 30m -tags restore -exec '$(LOOPBACK_ONLY)' -run '^TestRestoreUnderControllers$$' ./e2e
