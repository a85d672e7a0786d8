package cli

import (
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/harmless"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// mostKeysShown of each change keeps the text about a large cluster short. JSON has them all.
const mostKeysShown = 10

type cloneReport struct {
	transfer.CloneResult
	From    string           `json:"from"`
	To      string           `json:"to"`
	Exact   bool             `json:"exact"`
	Changes []harmless.Entry `json:"changes"`
}

func (r cloneReport) text() string {
	var text strings.Builder
	for _, entry := range r.Changes {
		fmt.Fprintf(&text, "%s (%d): %s\n", printable(entry.Kind), len(entry.Keys), entry.Change)
		for _, key := range entry.Keys[:min(len(entry.Keys), mostKeysShown)] {
			fmt.Fprintf(&text, "  %s\n", printable(key))
		}
		if more := len(entry.Keys) - mostKeysShown; more > 0 {
			fmt.Fprintf(&text, "  and %d more\n", more)
		}
	}
	fmt.Fprintf(&text, "Copied %d objects (%s) from %s to %s.\n", r.Objects, byteSize(r.Bytes), r.From, r.To)
	return text.String() + columns(
		"As of:\t"+r.Time.Format(time.RFC3339Nano),
		"Its apiservers need:\t--etcd-prefix="+printable(r.EtcdPrefix)+", and the original's encryption configuration")
}

func newTenantClone(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "clone ORIGINAL COPY",
		Short: "Copy a tenant, as it is or as it was",
		Long: `Copy a tenant, as it is or as it was, while it runs. Encrypted values stay valid.

The copy is a new tenant with own keys and the original's quotas. If the command is
interrupted, run it again to resume.

The copy is cut off from the original's disks, load balancers and machines. It has no
Nodes, its volumes have the policy Retain and no driver, and its load balancers have
new UIDs and no controller. The command lists what it changed. If an encrypted
value may have to change, it needs --encryption-provider-config.`,
		Example: `  spannerstore tenant clone blue staging --at 5m
  spannerstore tenant clone blue blue2 --exact    # to take the original's place`,
		Args:              takes(2, 2),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	at := addTimeFlag(cmd, "at", "copy the past, within version retention")
	exact := cmd.Flags().Bool("exact", false, "change nothing, so the copy's controllers can take over or delete the original's disks, load balancers and machines")
	objects := &objectReader{}
	cmd.Flags().StringVar(&objects.encryptionFile, encryptionFlag, "", "the apiservers' `file` of this name, to change encrypted values with")
	return g.runs(cmd, func(s session, args []string) (_ report, err error) {
		if err := objects.load(s.Context()); err != nil {
			return nil, err
		}
		done := cloneReport{From: strings.TrimSpace(args[0]), To: strings.TrimSpace(args[1]), Exact: *exact, Changes: []harmless.Entry{}}
		options := transfer.CloneOptions{From: done.From, To: done.To, At: at.resolve(s.database.Now().Time()), Progress: s.progress}
		if !done.Exact {
			options.Plan = func(rows iter.Seq2[table.Row, error], etcdPrefix string) (transfer.Changes, error) {
				plan, err := harmless.Plan(s.Context(), rows, harmless.Options{Copy: done.To, EtcdPrefix: etcdPrefix, Keyring: objects.keyring})
				done.Changes = append(done.Changes, plan.Report...)
				return plan.Changes, err
			}
		}
		done.CloneResult, err = transfer.Clone(s.Context(), s.database, options)
		return done, err
	})
}
