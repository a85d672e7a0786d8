package harmless

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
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

// mayHaveLoadBalancer also holds for a Service that has changed its type, and whose load balancer is not yet deleted.
func mayHaveLoadBalancer(o object) bool {
	return o.kind != "Service" ||
		o.Text("spec", "type") == string(corev1.ServiceTypeLoadBalancer) ||
		len(o.List("status", "loadBalancer", "ingress")) > 0 ||
		slices.ContainsFunc(o.Meta().Finalizers, balancerFinalizer.MatchString) ||
		slices.ContainsFunc(slices.Collect(maps.Keys(o.Meta().Annotations)), namingAnnotation.MatchString)
}

// disconnectLoadBalancer also takes the class away. A new UID is not enough, as
// some controllers find a load balancer by the object's namespace and name.
func disconnectLoadBalancer(u *unstructured.Unstructured) {
	delete(u.Object, "status")
	removeFinalizers(u)
	removeAnnotations(u, namingAnnotation.MatchString)
	spec := specOf(u)
	switch u.GetKind() {
	case "Service":
		delete(spec, "loadBalancerIP")
		if spec["type"] == string(corev1.ServiceTypeLoadBalancer) {
			spec["loadBalancerClass"] = nobody
		}
	case "Ingress":
		removeAnnotations(u, func(name string) bool { return name == "kubernetes.io/ingress.class" })
		spec["ingressClassName"] = nobody
	case "Gateway":
		delete(spec, "addresses")
		spec["gatewayClassName"] = nobody
	}
}
