package rules

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

func nodePorts(service *stored.Object) sets.Set[string] {
	ports := sets.New(fmt.Sprint("node port ", stored.Field[int64](service.Fields(), "spec", "healthCheckNodePort")))
	for _, port := range stored.Items(service.Fields(), "spec", "ports") {
		ports.Insert(fmt.Sprint("node port ", stored.Field[int64](port, "nodePort")))
	}
	return ports.Delete("node port 0")
}

// addressesOf names what a Service has that no other may have.
func addressesOf(service *stored.Object) []string {
	addresses := sets.List(nodePorts(service))
	for _, address := range service.List("spec", "clusterIPs") {
		if address != corev1.ClusterIPNone {
			addresses = append(addresses, fmt.Sprint("cluster IP ", address))
		}
	}
	return addresses
}

func (j *Judge) addressesAreFree(d *draft) string {
	if d.Resource != stored.Services {
		return ""
	}
	if j.addresses == nil {
		j.addresses = map[string]stored.Location{}
		for at, service := range j.cluster.Live(stored.Services.Path + "/") {
			for _, address := range addressesOf(service) {
				j.addresses[address] = at
			}
		}
	}
	d.noteFreedPorts()
	for _, address := range addressesOf(d.Write) {
		user, taken := j.addresses[address]
		if !taken || slices.Contains(addressesOf(d.Live), address) {
			continue
		}
		if j.resultAt(user).action != Delete {
			return fmt.Sprintf("Its %s now belongs to %s. Change or delete that first.", address, user.Arguments())
		}
		d.Needs = append(d.Needs, user)
	}
	return ""
}

// noteFreedPorts gives the time of kube-apiserver's repair loop, which runs every three minutes and frees a port on its third run.
func (d *draft) noteFreedPorts() {
	if freed := sets.List(nodePorts(d.Live).Difference(nodePorts(d.Write))); len(freed) > 0 {
		d.note(fmt.Sprintf("The apiserver frees %s only after up to nine minutes.", strings.Join(freed, " and ")))
	}
}

// noteMissingEndpoints warns of a Service whose Endpoints no controller makes, and that returns without them.
func (j *Judge) noteMissingEndpoints(d *draft) {
	selects := len(d.Write.Strings("spec", "selector")) > 0
	if d.Resource != stored.Services || d.Action != Revive || !d.Write.Has("spec") || selects || d.Write.Text("spec", "type") == string(corev1.ServiceTypeExternalName) {
		return
	}
	candidates := []stored.Location{{Resource: stored.Endpoints, Namespace: d.Namespace, Name: d.Name}}
	for c := range j.cluster.Cases(stored.EndpointSlices.Key(d.Namespace, "")) {
		if slice := cmp.Or(c.Past, c.Live); slice.Meta().Labels[discoveryv1.LabelServiceName] == d.Name && !slice.MadeByCluster() {
			candidates = append(candidates, c.Location)
		}
	}
	advice := "Create them with kubectl."
	for _, at := range candidates {
		// An EndpointSlice may name the Service as its owner, so its verdict cannot be asked for here.
		switch c := j.cluster.Case(at); {
		case c.Live != nil, c.Past != nil && c.Selected:
			return
		case c.Past != nil:
			advice = fmt.Sprintf("Bring them back with %s.", j.command(at))
		}
	}
	d.note("It has no selector and no Endpoints, so it reaches nothing. " + advice)
}
