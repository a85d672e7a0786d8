package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type cloneReport struct {
	transfer.CloneResult
	From string `json:"from"`
	To   string `json:"to"`
}

func (r cloneReport) text() string {
	return fmt.Sprintf("Copied %d objects (%s) from %s to %s.\n", r.Objects, byteSize(r.Bytes), r.From, r.To) + columns(
		"As of:\t"+r.Time.Format(time.RFC3339Nano),
		"Its apiservers need:\t--etcd-prefix="+r.EtcdPrefix+", and the original's encryption configuration")
}

func newTenantClone(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "clone ORIGINAL COPY",
		Short: "Copy a tenant, as it is or as it was",
		Long: `Copy a tenant, as it is or as it was, while it runs. Encrypted values stay valid.

The copy is a new tenant with own keys and the original's quotas. If the command is
interrupted, the same command resumes it.

The copy names the original's disks, load balancers and machines, and holds its
credentials. Controllers that run against the copy can change or delete those.`,
		Example:           `  spannerstore tenant clone blue staging --at 5m`,
		Args:              takes(2, 2),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	out := addOutput(cmd, formatText)
	at := addTimeFlag(cmd, "at", "copy the past, within version retention")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return g.withEngine(cmd.Context(), func(database *engine.Engine) error {
			heads, err := database.Heads(cmd.Context())
			if err != nil {
				return err
			}
			report, progress := cloneReport{From: strings.TrimSpace(args[0]), To: strings.TrimSpace(args[1])}, newProgress(cmd.ErrOrStderr())
			report.CloneResult, err = transfer.Clone(cmd.Context(), database, transfer.CloneOptions{
				From: report.From, To: report.To, At: at.resolve(heads.ReadAt.Time()), Progress: progress,
			})
			progress.End()
			if err != nil {
				return err
			}
			cmd.PrintErrln("Warning: controllers that run against the copy can change or delete the original's disks, load balancers and machines.")
			return out.print(cmd, report)
		})
	}
	return cmd
}
