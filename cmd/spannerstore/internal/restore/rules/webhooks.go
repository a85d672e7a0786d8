package rules

import (
	"cmp"
	"fmt"
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

var webhookConfigurations = []stored.Resource{stored.MutatingWebhooks, stored.ValidatingWebhooks}

// webhook is one that refuses requests while its Service does not answer. A mutating one has the same fields.
type webhook struct {
	admissionv1.ValidatingWebhook
	configuration, service stored.Location
	// place is its index in the configuration.
	place int
}

func webhooksOf(at stored.Location, configuration *stored.Object) (found []webhook) {
	for place, fields := range stored.Items(configuration.Fields(), "webhooks") {
		w := webhook{configuration: at, place: place}
		err := runtime.DefaultUnstructuredConverter.FromUnstructured(fields, &w.ValidatingWebhook)
		if service := w.ClientConfig.Service; err == nil && service != nil && ptr.Deref(w.FailurePolicy, admissionv1.Fail) == admissionv1.Fail {
			w.service = stored.Location{Resource: stored.Services, Namespace: service.Namespace, Name: service.Name}
			found = append(found, w)
		}
	}
	return found
}

// admitsPods reports whether it is asked about a new Pod with some labels, in a namespace with some others.
func (w webhook) admitsPods(namespace, pod map[string]string) bool {
	hasPods := slices.ContainsFunc(w.Rules, func(rule admissionv1.RuleWithOperations) bool {
		creates := slices.Contains(rule.Operations, admissionv1.Create) || slices.Contains(rule.Operations, admissionv1.OperationAll)
		core := slices.Contains(rule.APIGroups, "") || slices.Contains(rule.APIGroups, "*")
		return creates && core && slices.ContainsFunc(rule.Resources, func(name string) bool { return name == stored.Pods.Name || name == "*" || name == "*/*" })
	})
	return hasPods && selects(w.NamespaceSelector, namespace) && selects(w.ObjectSelector, pod)
}

func selects(selector *metav1.LabelSelector, set labels.Set) bool {
	parsed, err := metav1.LabelSelectorAsSelector(cmp.Or(selector, &metav1.LabelSelector{}))
	return err == nil && parsed.Matches(set)
}

func (w webhook) ignoreCommand() string {
	return fmt.Sprintf(`kubectl patch %s --type=json -p '[{"op":"add","path":"/webhooks/%d/failurePolicy","value":"Ignore"}]'`, w.configuration, w.place)
}

// noteWebhooks warns of a webhook that returns without its Service, and of a workload whose Pods their own webhook must admit.
func (j *Judge) noteWebhooks(d *draft) {
	if d.Action == Revive && slices.Contains(webhookConfigurations, d.Resource) {
		for _, w := range webhooksOf(d.Location, d.Write) {
			if !j.resultAt(w.service).exists {
				d.note(fmt.Sprintf("Its webhook %s refuses every request that it is asked about until %s is back.", w.Name, w.service.Arguments()))
			}
		}
	}
	pod := d.Write.Strings("spec", "template", "metadata", "labels")
	stopped := d.Live == nil || d.Live.Terminating() || d.Live.Has("spec", "replicas") && stored.Field[int64](d.Live.Fields(), "spec", "replicas") == 0
	if !stopped || len(pod) == 0 || d.Write.MadeByCluster() {
		return
	}
	for _, w := range j.webhooksAfter() {
		if w.service.Namespace != d.Namespace {
			continue
		}
		selector := cmp.Or(j.objectAfter(w.service), j.cluster.Case(w.service).Past).Strings("spec", "selector")
		namespace := j.objectAfter(d.NamespaceAndDefinition()[0]).Meta().Labels
		if len(selector) > 0 && labels.SelectorFromSet(selector).Matches(labels.Set(pod)) && w.admitsPods(namespace, pod) {
			d.note(fmt.Sprintf("Its Pods serve the webhook %s, which blocks new Pods, these too, while none of them runs. Run `%s`, and set Fail again once they do.",
				w.Name, w.ignoreCommand()))
		}
	}
}

// webhooksAfter returns those that the restore leaves.
func (j *Judge) webhooksAfter() []webhook {
	if j.webhooks == nil {
		j.webhooks = []webhook{}
		for _, resource := range webhookConfigurations {
			for c := range j.cluster.Cases(resource.Path + "/") {
				j.webhooks = append(j.webhooks, webhooksOf(c.Location, j.Decide(c).leaves(c))...)
			}
		}
	}
	return j.webhooks
}
