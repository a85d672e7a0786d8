package options

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	serverstorage "k8s.io/apiserver/pkg/server/storage"
)

const (
	etcdOverridesFlag     = "--etcd-servers-overrides"
	databaseOverridesFlag = "--spanner-database-overrides"
)

// override sends a resource, or all of a group, away from the main database.
// Exactly one of etcdServers and database is set.
type override struct {
	flag        string
	resource    schema.GroupResource
	etcdServers []string // sorted, so that equal sets share one location
	database    string
}

func (o override) String() string {
	return fmt.Sprintf("%s entry %s/%s", o.flag, o.resource.Group, o.resource.Resource)
}

// overrides parses both override flags.
func (o *Options) overrides() ([]override, error) {
	var all []override
	for _, entry := range o.etcd.EtcdServersOverrides {
		resource, servers, ok := parseOverride(entry)
		if !ok {
			return nil, fmt.Errorf("%s entry %q is malformed: want group/resource#URL;URL, such as /events#https://etcd:2379", etcdOverridesFlag, entry)
		}
		slices.Sort(servers)
		all = append(all, override{flag: etcdOverridesFlag, resource: resource, etcdServers: servers})
	}
	for _, entry := range o.DatabaseOverrides {
		resource, databases, ok := parseOverride(entry)
		if !ok || len(databases) != 1 {
			return nil, fmt.Errorf("%s entry %q is malformed: want group/resource#database, such as /events#projects/P/instances/I/databases/D", databaseOverridesFlag, entry)
		}
		all = append(all, override{flag: databaseOverridesFlag, resource: resource, database: databases[0]})
	}

	first := map[schema.GroupResource]override{}
	for _, next := range all {
		if earlier, ok := first[next.resource]; ok && (earlier.database != next.database || !slices.Equal(earlier.etcdServers, next.etcdServers)) {
			return nil, fmt.Errorf("%s and %s send one resource to two places: remove one", earlier, next)
		}
		first[next.resource] = next
	}
	return all, nil
}

func parseOverride(entry string) (resource schema.GroupResource, targets []string, ok bool) {
	// No group, resource, URL or database name contains a space.
	parsed, err := genericoptions.ParseEtcdServersOverrides([]string{strings.Join(strings.Fields(entry), "")})
	if err != nil || parsed[0].GroupResource.Resource == "" {
		return resource, nil, false
	}
	return storedAs(parsed[0].GroupResource), parsed[0].Servers, true
}

// storedAs maps a resource to the one whose keys it uses. Events are served by
// two groups from one set of keys, which must not be split between databases.
func storedAs(resource schema.GroupResource) schema.GroupResource {
	if resource.Group == "events.k8s.io" {
		return schema.GroupResource{Resource: "events"}
	}
	return resource
}

// route is an override whose location is open.
type route struct {
	override
	to   *location
	used bool // some store has matched it; guarded by Storage.mu
}

// locate returns where resource is kept.
func (s *Storage) locate(resource schema.GroupResource) *location {
	resource = storedAs(resource)
	wholeGroup := schema.GroupResource{Group: resource.Group, Resource: serverstorage.AllResources}

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range []schema.GroupResource{resource, wholeGroup} {
		if r, ok := s.routes[key]; ok {
			r.used = true
			return r.to
		}
	}
	return s.main()
}

// CheckOverrides returns an error for an override that matches none of the
// server's resources, since a typing mistake would otherwise make a resource's
// objects seem to vanish. Call it once the server has installed its APIs.
// Groups that a CustomResourceDefinition could add later are not checked.
func (s *Storage) CheckOverrides() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.routes {
		if couldBeCustom := strings.Contains(r.resource.Group, "."); !r.used && !couldBeCustom {
			return fmt.Errorf("%s matches no resource of this server: use the group and plural name from `kubectl api-resources`, such as /events or apps/deployments", r)
		}
	}
	return nil
}
