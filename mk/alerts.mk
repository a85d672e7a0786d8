.PHONY: lint-outage-alerts

lint: lint-outage-alerts

lint-outage-alerts: ## Test the alert rules with promtool, on the metrics of a backend in an outage
	@set -e; cases=$$(mktemp -d); trap 'rm -r "$$cases"' EXIT; \
	cp deploy/alerts.yaml "$$cases"; \
	$(GO) test -vet=off -count=1 -run '^TestOutage' ./test -alert-cases "$$cases"; \
	promtool test rules "$$cases"/*.json
