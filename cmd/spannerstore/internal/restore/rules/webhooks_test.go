package rules

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

func TestAServiceWithNoSelectorNeedsItsEndpoints(t *testing.T) {
	manual := object("v1 Service", "db", "1").By(person, `{spec: {ports: [{port: 80}]}}`)
	endpoints := object("v1 Endpoints", "db", "2").By(person, `{subsets: [{addresses: [{ip: 10.0.0.1}]}]}`)
	slice := object("discovery.k8s.io/v1 EndpointSlice", "one", "3").By(person, `{metadata: {labels: {kubernetes.io/service-name: db}}}`)
	v := cases{
		"services/specs/alone/db": deleted(manual), "outside services/endpoints/alone/db": deleted(endpoints),
		"services/specs/both/db": deleted(manual), "services/endpoints/both/db": deleted(endpoints),
		"services/specs/sliced/db": deleted(manual), "outside endpointslices/sliced/one": unchanged(slice),
		"services/specs/never/db":     deleted(manual),
		"services/specs/selecting/db": deleted(manual.By(person, `{spec: {selector: {app: db}}}`)),
		"services/specs/external/db":  deleted(manual.By(person, `{spec: {type: ExternalName}}`)),
	}.judge(Options{})
	require.Contains(t, v.notes("services/specs/alone/db"), "reaches nothing. Bring them back with `restore --at 1 endpoints/db -n alone`.")
	require.Contains(t, v.notes("services/specs/never/db"), "Create them with kubectl")
	for _, namespace := range []string{"both", "sliced", "selecting", "external"} {
		v.requireWritten(t, "services/specs/"+namespace+"/db", Revive)
		require.Empty(t, v.notes("services/specs/"+namespace+"/db"), namespace)
	}
}

func TestAWebhookBlocksItsOwnPods(t *testing.T) {
	const key = "deployments/policy/web"
	server := deployment.By(person, `{spec: {template: {metadata: {labels: {app: gate}}}}}`)
	service := object("v1 Service", "gate", "2").By(person, `{spec: {selector: {app: gate}}}`)
	configuration := func(more string) storedtest.Object {
		return object("admissionregistration.k8s.io/v1 ValidatingWebhookConfiguration", "gate", "3").By(person, `{webhooks: [{name: gate.example.com, `+more+`
			clientConfig: {service: {namespace: policy, name: gate}}, rules: [{operations: [CREATE], apiGroups: [""], resources: [pods]}]}]}`)
	}
	notes := func(server Case, more string) string {
		return cases{
			key: server, "outside services/specs/policy/gate": unchanged(service), "outside validatingwebhookconfigurations/gate": unchanged(configuration(more)),
			"outside namespaces/policy": unchanged(object("v1 Namespace", "policy", "4").Set(`{metadata: {labels: {trusted: "yes"}}}`)),
		}.judge(Options{}).notes(key)
	}
	require.Contains(t, notes(deleted(server), ""), "kubectl patch validatingwebhookconfigurations/gate --type=json")
	require.Contains(t, notes(changed(server, server.By(person, `{spec: {replicas: 0}}`)), ""), "blocks new Pods, these too")
	require.Empty(t, notes(changed(server, server.By(person, `{spec: {replicas: 1}}`)), ""))
	require.Empty(t, notes(deleted(server), "failurePolicy: Ignore,"))
	require.Empty(t, notes(deleted(server), "namespaceSelector: {matchExpressions: [{key: trusted, operator: DoesNotExist}]},"))
	require.Empty(t, notes(deleted(server.By(person, `{spec: {template: {metadata: {labels: {app: other}}}}}`)), ""))

	alone := cases{"validatingwebhookconfigurations/gate": deleted(configuration(""))}.judge(Options{})
	require.Contains(t, alone.notes("validatingwebhookconfigurations/gate"), "until services/gate -n policy is back")
}
