package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

func newTenant(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "tenant",
		Short: "Add, limit, suspend, remove, list and clone the tenants of the etcd endpoint",
		Long: `Add, limit, suspend, remove, list and clone the tenants of
"spannerstore serve --tenants".

A tenant has the name in its client certificate. To look into one, import into it,
export it or drop it, give those commands --tenant.`,
		Example: `  spannerstore tenant add blue --own-keys --quota 8Gi
  spannerstore tenant ls`,
		Args: cobra.NoArgs,
		// Without this, a mistyped subcommand would print the help and succeed.
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newTenantAdd(g), newTenantSet(g), newTenantRm(g), newTenantLs(g), newTenantClone(g))
	return cmd
}

// settingsReport is what an operator has chosen for a tenant.
type settingsReport struct {
	Name    string `json:"name"`
	State   string `json:"state"`
	OwnKeys bool   `json:"ownKeys"`
	// Quota has zero for the replicas' default, and -1 for none.
	Quota usage.Quota `json:"quota"`
}

func settingsOf(r engine.Record) settingsReport {
	return settingsReport{Name: r.TenantName(), State: r.Shown(), OwnKeys: r.OwnKeys, Quota: r.Quota}
}

func (r settingsReport) keys() string {
	if r.OwnKeys {
		return "own"
	}
	return table.TenantPrefix(r.Name)
}

func (r settingsReport) text() string {
	state := r.State
	if state == string(engine.Ungranted) {
		state += ", until its manager grants it the role"
	}
	return columns("Tenant:\t"+r.Name, "State:\t"+state, "Keys:\t"+r.keys(),
		"Quota:\t"+showQuota(r.Quota.Bytes, 0, byteSize), "Write quota:\t"+showQuota(r.Quota.WritesPerSecond, 0, perSecond))
}

func perSecond(writes int64) string { return fmt.Sprint(writes, "/s") }

// showQuota takes zero for a default that is not known.
func showQuota(own, byDefault int64, format func(int64) string) string {
	switch {
	case own > 0:
		return format(own)
	case own == usage.Unlimited:
		return "none"
	case byDefault > 0:
		return format(byDefault) + " (default)"
	default:
		return "default"
	}
}

var accessByState = map[string]engine.Access{"serving": engine.Full, "read-only": engine.ReadOnly, "suspended": engine.Suspended}

// stateFlag is the --state flag.
type stateFlag struct{ access *engine.Access }

func (stateFlag) Type() string   { return "state" }
func (stateFlag) String() string { return "" }

func (f stateFlag) Set(text string) error {
	access, known := accessByState[strings.ToLower(strings.TrimSpace(text))]
	if !known {
		return errors.New("choose one of serving, read-only and suspended")
	}
	*f.access = access
	return nil
}

// changeTenant runs a command whose one argument is a tenant, and prints the record that change stores.
func (g *globals) changeTenant(cmd *cobra.Command, settings *engine.Settings, change func(session, *engine.Inspection) (engine.Record, error)) {
	cmd.Flags().Var(bytesQuota(&settings.Quota.Bytes), "quota", "the most bytes of keys and values, such as 8Gi; or none, or default for the replicas' own")
	cmd.Flags().Var(rateQuota(&settings.Quota.WritesPerSecond), "write-quota", "the most writes a second, such as 200; or none, or default")
	cmd.Flags().Var(stateFlag{&settings.Access}, "state", "serving, read-only or suspended")
	cmd.Args, cmd.ValidArgsFunction = takes(1, 1), cobra.NoFileCompletions
	g.runs(cmd, func(s session, args []string) (report, error) {
		tenant, err := s.database.InspectTenant(s.Context(), strings.TrimSpace(args[0]))
		if err != nil {
			return nil, err
		}
		changed, err := change(s, tenant)
		return settingsOf(changed), err
	})
}

func newTenantAdd(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add NAME",
		Short: "Add a tenant",
		Long: `Add a tenant, whose clients have NAME as their certificate's common name.

With --own-keys it has a whole key space, so its apiservers need no --etcd-prefix.
Otherwise it reaches the keys under /NAME/, as it would without this command.

Adding a tenant that has been dropped begins it anew, with the settings given
here. That ends the chance to undo the drop, so the command asks first.`,
		Example: `  spannerstore tenant add blue --own-keys --quota 8Gi --write-quota 500`,
	}
	var settings engine.Settings
	cmd.Flags().BoolVar(&settings.OwnKeys, "own-keys", false, "give the tenant a whole key space")
	addYes(cmd)
	g.changeTenant(cmd, &settings, func(s session, tenant *engine.Inspection) (engine.Record, error) {
		if err := s.confirmNewLife(tenant.Record(), "Add it anew, with only the settings given here?"); err != nil {
			return engine.Record{}, err
		}
		return tenant.AddTenant(cmd.Context(), settings)
	})
	return cmd
}

func newTenantSet(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "set NAME",
		Short: "Change a tenant's state or quotas",
		Long: `Change a tenant's state or quotas, while the replicas run.

Once the command has returned, no replica applies a write of a tenant that is
read-only or suspended. A suspended one cannot read or watch either.`,
		Example: `  spannerstore tenant set blue --state suspended
  spannerstore tenant set blue --quota 16Gi --write-quota none`,
	}
	var given engine.Settings
	g.changeTenant(cmd, &given, func(s session, tenant *engine.Inspection) (engine.Record, error) {
		r, changed := tenant.Record(), cmd.Flags().Changed
		if changed("state") {
			r.Access = given.Access
		}
		if changed("quota") {
			r.Quota.Bytes = given.Quota.Bytes
		}
		if changed("write-quota") {
			r.Quota.WritesPerSecond = given.Quota.WritesPerSecond
		}
		exists, err := clusters.Exists(cmd.Context(), tenant)
		if err != nil {
			return r, err
		}
		if !exists && r.Access != engine.Full {
			if err := checkNoTypo(cmd.Context(), s.database, r.TenantName()); err != nil {
				return r, err
			}
		}
		if !exists {
			cmd.PrintErrf("Note: %s had no keys and no record, so check the name. The settings apply to any certificate that has it.\n", r.TenantName())
		}
		return tenant.SetTenant(cmd.Context(), r.Access, r.Quota)
	})
	cmd.MarkFlagsOneRequired("state", "quota", "write-quota")
	return cmd
}

// shortestTypo is the length from which two changed letters look like a typing mistake, and not like another name.
const shortestTypo = 4

// checkNoTypo refuses an unknown name that is nearly a tenant's, which the operator would then believe to be suspended.
func checkNoTypo(ctx context.Context, database *engine.Engine, name string) error {
	if len(name) < shortestTypo {
		return nil
	}
	tenants, err := database.Tenants(ctx)
	var names []string
	for _, tenant := range tenants {
		names = append(names, tenant.TenantName())
	}
	if similar := stored.Similar(name, names); len(similar) > 0 {
		return fmt.Errorf("there is no tenant %s; did you mean %s? `spannerstore tenant add` takes the same flags for a new one", name, similar[0])
	}
	return err
}
