package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

const tenantFlag = "tenant"

// tenantName is the --tenant flag, or an argument that names one.
type tenantName string

func (n *tenantName) String() string { return string(*n) }
func (n *tenantName) Type() string   { return "name" }

// Set refuses an empty name, so that an unset shell variable does not select another cluster.
func (n *tenantName) Set(text string) error {
	*n = tenantName(strings.TrimSpace(text))
	return engine.CheckTenantName(string(*n))
}

// namedTenant returns what --tenant says, or "".
func namedTenant(cmd *cobra.Command) string { return cmd.Flags().Lookup(tenantFlag).Value.String() }

// namesCluster reports whether the user chose the cluster, and did not leave it to the default.
func namesCluster(cmd *cobra.Command) bool {
	return cmd.Flags().Changed("prefix") || cmd.Flags().Changed(tenantFlag)
}

// inspectTenant refuses a name that no tenant has.
func inspectTenant(cmd *cobra.Command, database *engine.Engine, name string) (*engine.Inspection, error) {
	tenant, err := database.InspectTenant(cmd.Context(), name)
	if err != nil {
		return nil, err
	}
	exists, err := clusters.Exists(cmd.Context(), tenant)
	if err == nil && !exists {
		err = fmt.Errorf("there is no tenant %s; `spannerstore tenant ls` lists them, and `spannerstore tenant add` adds one", name)
	}
	return tenant, err
}

// place is where --prefix and --tenant lead.
type place struct {
	// prefix is the start of the stored keys.
	prefix keyPrefix
	// tenant is nil without --tenant.
	tenant *engine.Inspection
}

// locate takes --prefix as the tenant's clients see it. Without that flag, a tenant
// stands for all its keys if whole is set, and otherwise for those of its apiservers.
func locate(cmd *cobra.Command, database *engine.Engine, prefix keyPrefix, whole bool) (p place, err error) {
	if namedTenant(cmd) == "" {
		return place{prefix: prefix}, nil
	}
	if p.tenant, err = inspectTenant(cmd, database, namedTenant(cmd)); err != nil {
		return p, err
	}
	found := p.tenant.Prefix
	if cmd.Flags().Changed("prefix") {
		found, err = p.storedKey(string(prefix))
	} else if !whole {
		found, err = clusters.ServedPrefix(cmd.Context(), p.tenant)
	}
	p.prefix = keyPrefix(found)
	return p, err
}

// inspectWhole looks at what --prefix names, or else at all the keys of --tenant.
func (s session) inspectWhole(prefix keyPrefix) (*engine.Inspection, error) {
	found, err := locate(s.Command, s.database, prefix, true)
	if err != nil {
		return nil, err
	}
	return s.database.Inspect(s.Context(), found.prefix.String())
}

// keyspace turns the keys that the cluster's apiservers name into stored ones, and back.
func (p place) keyspace() table.Keyspace {
	if p.tenant == nil {
		return ""
	}
	return p.tenant.Keyspace()
}

// storedKey takes a key as the tenant's clients name it, or as it is stored and printed.
func (p place) storedKey(key string) (string, error) {
	if !strings.HasPrefix(key, p.keyspace().Stored("/")) {
		key = p.keyspace().Stored(key)
	}
	if p.tenant != nil && !strings.HasPrefix(key, p.tenant.Prefix) {
		return "", fmt.Errorf("%s is outside the tenant, whose keys are under %s", printable(key), p.tenant.Prefix)
	}
	return key, nil
}
