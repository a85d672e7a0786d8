package main

import "strings"

// focus selects the conformance specs of these suites.
var focus = anyOf(
	`\[sig-api-machinery\] `,
	`\[sig-auth\] SubjectReview `,
	`\[sig-instrumentation\] Events `,
	`\[sig-network\] Ingress(Class)? API `,
	`\[sig-node\] (Lease|PodTemplates) `,
	`\[sig-storage\] (PersistentVolumes|StorageClasses) CSI Conformance `,
) + `.*\[Conformance\]`

// skip removes from them the specs that need a node.
var skip = anyOf(
	`\] (AdmissionWebhook|Aggregator|CustomResourceConversionWebhook|CustomResourceFieldSelectors|OrderedNamespaceDeletion) `,
	`Garbage collector should (keep the rc around|not delete dependents|orphan pods created by rc if delete options say so)`,
	`Namespaces should ensure that all pods are removed`,
)

func anyOf(patterns ...string) string { return "(" + strings.Join(patterns, "|") + ")" }
