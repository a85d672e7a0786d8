package transfer

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/table"
)

// mostNamed keeps a message to a few lines.
const mostNamed = 20

// companions are where k3s, vcluster and OpenShift keep keys beside those of their apiservers.
var companions = []string{"bootstrap", "vcluster", "openshift.io"}

// sourceClusters tells from a source's keys how many clusters they belong to.
type sourceClusters struct {
	file manifest
	// recorded has the prefixes of the file's records, as its keys name them.
	recorded sets.Set[string]
	// found has every prefix that shows itself a cluster, and segments every first segment.
	found, segments sets.Set[string]
	// proven has those of found that are clusters for certain, even if they lie inside another.
	proven sets.Set[string]
	// ownKeys means that some of the keys are a tenant's own keys, as they are stored.
	ownKeys bool
}

func newSourceClusters(file manifest) *sourceClusters {
	c := &sourceClusters{file: file, recorded: sets.New[string](), found: sets.New[string](), segments: sets.New[string](), proven: sets.New[string]()}
	for _, saved := range file.Records {
		c.recorded.Insert(file.inFile(saved))
	}
	return c
}

func (c *sourceClusters) add(key string, value []byte) {
	if cluster := kubekeys.ClusterProvenBy(key, value); cluster != "" {
		c.proven.Insert(cluster)
	}
	for i := range len(key) {
		if key[i] == '/' && c.recorded.Has(key[:i+1]) {
			c.found.Insert(key[:i+1])
		}
	}
	marked := kubekeys.ClusterByKey(key)
	if marked != "" {
		c.found.Insert(marked)
	}
	segment := table.FirstSegment(key)
	if segment == "" || slices.Contains(companions, segment) {
		return
	}
	prefix := table.TenantPrefix(segment)
	if c.file.ours {
		c.segments.Insert(prefix)
	}
	if strings.HasPrefix(key, prefix+"/") && (c.file.ours || marked != "") {
		c.found.Insert(prefix)
		c.ownKeys = true
	}
}

// checkOne refuses keys that would give one cluster's clients those of another. prefix is what the user chose, or "".
func (c *sourceClusters) checkOne(prefix string) error {
	if c.file.soleTenant() != nil {
		return nil
	}
	var clusters []string
	for _, found := range sets.List(c.found) {
		if len(clusters) == 0 || !strings.HasPrefix(found, clusters[len(clusters)-1]) {
			clusters = append(clusters, found)
		}
	}
	// In one of our databases, any first segment may have been a tenant's.
	if prefix == "" && len(clusters) < 2 && c.segments.Len() > 1 {
		clusters = sets.List(c.segments)
	}
	if len(clusters) < 2 && c.proven.Len() > 1 {
		clusters = sets.List(c.proven)
	}
	switch {
	case len(clusters) > 1:
		return fmt.Errorf("the source has several clusters: %s; choose one with --prefix", listed(clusters))
	case c.ownKeys && len(prefix) <= len("/"):
		return fmt.Errorf("the source has the tenant %s, with own keys; choose it with --prefix", listed(clusters))
	default:
		return nil
	}
}

func listed(names []string) string {
	if more := len(names) - mostNamed; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:mostNamed], ", "), more)
	}
	return strings.Join(names, ", ")
}
