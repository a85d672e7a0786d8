package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/usage"
)

type tenantsReport struct {
	Tenants []tenantReport `json:"tenants"`
}

type tenantReport struct {
	settingsReport
	// Usage is nil until a replica has reported it. Reported is when one last found it changed.
	Usage    *usage.Report `json:"usage,omitempty"`
	Reported time.Time     `json:"reported,omitzero"`
}

func (r tenantsReport) text() string {
	if len(r.Tenants) == 0 {
		return "There are no tenants.\n"
	}
	lines := []string{"NAME\tSTATE\tKEYS\tOBJECTS\tSIZE\tQUOTA\tWRITES\tWRITE QUOTA\tLARGEST"}
	for _, t := range r.Tenants {
		lines = append(lines, t.line())
	}
	return columns(lines...)
}

func (t tenantReport) line() string {
	objects, size, writes, inForce := "-", "-", "-", usage.Quota{}
	var largest []string
	if used := t.Usage; used != nil {
		objects, size, writes, inForce = fmt.Sprint(used.Objects), byteSize(used.Bytes), fmt.Sprintf("%.1f/s", used.WritesPerSecond), used.Quota
		for _, resource := range used.Largest {
			largest = append(largest, printable(resource.Name)+" "+byteSize(resource.Bytes))
		}
	}
	return strings.Join([]string{
		t.Name, t.State, t.keys(), objects, size, showQuota(t.Quota.Bytes, inForce.Bytes, byteSize),
		writes, showQuota(t.Quota.WritesPerSecond, inForce.WritesPerSecond, perSecond), strings.Join(largest, ", "),
	}, "\t")
}

func newTenantLs(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List the tenants, with what each stores and writes",
		Long: `List the tenants, with what each stores and writes.

It reads none of their keys. The figures are those that the running replicas have
stored, and are some seconds old. A tenant has none until a replica has counted it.`,
		Example:           `  spannerstore tenant ls -o json | jq -r '.tenants[].name'`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	return g.runs(cmd, func(s session, _ []string) (report, error) {
		tenants, err := s.database.Tenants(s.Context())
		listed := tenantsReport{Tenants: []tenantReport{}}
		for _, t := range tenants {
			// A manager that has removed a tenant does not want it back.
			if t.IsCluster() || t.Grant != engine.Removed {
				listed.Tenants = append(listed.Tenants, tenantReport{settingsOf(t.Record), t.Usage, t.Reported})
			}
		}
		return listed, err
	})
}
