package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/transfer"
)

type cutoverCommand struct {
	importFlags
	abort bool
}

func newCutover(g *globals) *cobra.Command {
	c := &cutoverCommand{}
	cmd := &cobra.Command{
		Use:   "cutover --from-etcd URL [--abort]",
		Short: "Switch a cluster from the etcd that an import follows",
		Long: `Switch a cluster from the etcd that "spannerstore import --follow" follows.

Each apiserver must either reach etcd through replicas of "spannerstore serve
--from-etcd", or be stopped. The command checks that, and that the copy equals
the source, and then asks. It closes etcd to writes with an alarm, copies the
last changes, and makes the replicas serve from Spanner. Writes wait meanwhile.

etcd stays closed, also after a restart. If the command dies before the switch,
the replicas or the import open etcd again, and you can run it again.

If the import has --to or --tenant, give this command the same, and its --prefix.`,
		Example: `  spannerstore cutover --from-etcd https://127.0.0.1:2379 \
    --cacert ca.crt --cert client.crt --key client.key`,
		Args:              takes(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	c.add(cmd, "the etcd that is being followed, at these URLs")
	cmd.Flags().BoolVar(&c.abort, "abort", false, "stop a cutover that has not switched yet, and open etcd again")
	cobra.CheckErr(cmd.MarkFlagRequired("from-etcd"))
	return g.runs(cmd, c.run)
}

type cutoverReport struct {
	transfer.CutoverResult
	// Reopen is the command that lifts etcd's alarm.
	Reopen string `json:"reopenCommand"`
}

func (r cutoverReport) text() string {
	summary := fmt.Sprintf("Switched. Writes waited for %.2f s, and %s is now served from Spanner.", r.PauseSeconds, r.Prefix)
	if r.Already {
		summary = fmt.Sprintf("The switch had been made already, and %s is served from Spanner.", r.Prefix)
	}
	return fmt.Sprintf("%s\netcd stopped at revision %d. It refuses writes, also after a restart, and can be switched off.\n"+
		"This command would open it again, without the writes that are made from now on:\n  %s\n", summary, r.SourceRevision, r.Reopen)
}

type cutoverAbortReport struct {
	Aborted bool `json:"aborted"`
}

func (r cutoverAbortReport) text() string {
	if r.Aborted {
		return "Stopped the cutover. The cluster stays in etcd, which takes writes.\n"
	}
	return "The cluster stays in etcd, which takes writes. Any cutover that is still checking or asking will end without a switch.\n"
}

func (c *cutoverCommand) run(s session, _ []string) (report, error) {
	etcd, err := c.openEtcd(s.Context())
	if err != nil {
		return nil, err
	}
	defer etcd.Close()
	options := c.options(s, "changed")
	if c.abort {
		aborted, err := transfer.AbortCutover(s.Context(), s.database, etcd, options)
		return cutoverAbortReport{aborted}, err
	}
	result, err := transfer.Cutover(s.Context(), s.database, etcd, options, func(check, finding string) { s.tell("%-12s%s", check+":", finding) })
	return cutoverReport{result, c.source.etcdctl("alarm disarm")}, err
}
