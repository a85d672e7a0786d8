package rules

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

func nodePorts(service *stored.Object) (ports []string) {
	add := func(fields map[string]any, path ...string) {
		if port, _, _ := unstructured.NestedInt64(fields, path...); port != 0 {
			ports = append(ports, fmt.Sprint("node port ", port))
		}
	}
	for _, entry := range service.List("spec", "ports") {
		port, _ := entry.(map[string]any)
		add(port, "nodePort")
	}
	add(service.Fields(), "spec", "healthCheckNodePort")
	slices.Sort(ports)
	return slices.Compact(ports)
}

// addressesOf names what a Service has that no other may have.
func addressesOf(service *stored.Object) []string {
	addresses := nodePorts(service)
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
	d.note(portsNote(d.Live, d.Write))
	for _, address := range addressesOf(d.Write) {
		holder, taken := j.addresses[address]
		if !taken || slices.Contains(addressesOf(d.Live), address) {
			continue
		}
		if j.fateOf(holder).action != Delete {
			return fmt.Sprintf("Its %s now belongs to %s. Change or delete that first.", address, holder.Arguments())
		}
		d.Needs = append(d.Needs, holder)
	}
	return ""
}

// portsNote gives the times of kube-apiserver's repair loop, which runs every three minutes and frees a port on its third run.
func portsNote(before, after *stored.Object) string {
	only := func(in, notIn *stored.Object) string {
		others := nodePorts(notIn)
		return strings.Join(slices.DeleteFunc(nodePorts(in), func(port string) bool { return slices.Contains(others, port) }), " and ")
	}
	var sentences []string
	if freed := only(before, after); freed != "" {
		sentences = append(sentences, fmt.Sprintf("The apiserver frees %s only after up to nine minutes.", freed))
	}
	if taken := only(after, before); taken != "" {
		sentences = append(sentences, fmt.Sprintf("The apiserver reserves %s again within three minutes.", taken))
	}
	return strings.Join(sentences, " ")
}
