package harmless

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// namingAnnotation matches the annotations that name a load balancer, a part of one, an address or a DNS record.
// The others stay, since one of them may be all that keeps a new load balancer private.
var namingAnnotation = regexp.MustCompile(strings.Join([]string{
	`(?i)(load-?balancer|lb)[-./]?(id|name|arn|ips?|ipv[46]|address)$`,
	`^load-balancer\.hetzner\.cloud/(id|name|ipv[46])$`,
	`(static-ip(-name)?|eip-allocations|private-ipv4-addresses|ip-addresses|pip-name|nodebalancer-id|existed-lbid)$`,
	`(forwarding-rule|target-proxy|url-map|backends|backend-service|healthcheck|firewall-rule(-for-hc)?)(-ipv6)?$`,
	`^(cloud\.google\.com/neg-status|alb\.ingress\.kubernetes\.io/group\.name|(lbipam\.cilium\.io|io\.cilium)/(lb-ipam-)?ips)$`,
	`^networking\.gke\.io/(addresses|backend-services|firewalls|forwarding-rules|health-checks|target-https?-proxies|url-maps)$`,
	`^external-dns\.(alpha\.)?kubernetes\.io/(internal-)?hostname$`,
}, "|"))

var balancerFinalizer = regexp.MustCompile(`load-?balancer|k8s\.aws|gke\.`)

// mayHaveLoadBalancer is also true of a Service that has changed its type, and whose load balancer is not yet deleted.
func mayHaveLoadBalancer(o object) bool {
	if o.kind != "Service" {
		return o.is(loadBalancerKinds...)
	}
	return o.Text("spec", "type") == string(corev1.ServiceTypeLoadBalancer) ||
		len(o.List("status", "loadBalancer", "ingress")) > 0 ||
		slices.ContainsFunc(o.Meta().Finalizers, balancerFinalizer.MatchString) ||
		slices.ContainsFunc(slices.Collect(maps.Keys(o.Meta().Annotations)), namingAnnotation.MatchString)
}

// disconnectLoadBalancer also takes the class away. A new UID is not enough, as
// some controllers find a load balancer by the object's namespace and name.
func disconnectLoadBalancer(u *unstructured.Unstructured) {
	delete(u.Object, "status")
	keepFinalizers(u)
	annotations := stored.Field[stored.Map](u.Object, "metadata", "annotations")
	maps.DeleteFunc(annotations, func(name string, _ any) bool { return namingAnnotation.MatchString(name) })
	switch spec := stored.Field[stored.Map](u.Object, "spec"); u.GetKind() {
	case "Service":
		delete(spec, "loadBalancerIP")
		if spec["type"] == string(corev1.ServiceTypeLoadBalancer) {
			spec["loadBalancerClass"] = nobody
		}
	case "Ingress":
		delete(annotations, "kubernetes.io/ingress.class")
		stored.SetField(u, nobody, "spec", "ingressClassName")
	case "Gateway":
		delete(spec, "addresses")
		stored.SetField(u, nobody, "spec", "gatewayClassName")
	}
}
