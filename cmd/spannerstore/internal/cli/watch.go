package cli

import (
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

var eventTypes = map[table.Kind]watch.EventType{table.Created: watch.Added, table.Updated: watch.Modified, table.Deleted: watch.Deleted}

type changeReport struct {
	Type watch.EventType `json:"type"`
	Key  string          `json:"key"`
	moment
	Encoding stored.Encoding `json:"encoding,omitempty"`
	// Object is nil if the value cannot be decoded. Of a deletion, it is the last value.
	Object *unstructured.Unstructured `json:"object,omitempty"`
}

func describeChange(change table.Change, as format, showSecrets bool) changeReport {
	value := change.Value
	if change.Kind == table.Deleted {
		value = change.Previous
	}
	r := changeReport{Type: eventTypes[change.Kind], Key: change.Key, moment: momentOf(change.Revision), Encoding: stored.EncodingOf(value)}
	if as == formatJSON {
		r.Object, _ = decodeAt(value, change.Revision) // The change is worth showing without it.
	}
	if r.Object != nil && !showSecrets {
		stored.HideSecrets(r.Object)
	}
	return r
}

func (r changeReport) text() string {
	return fmt.Sprintf("%s  %d  %-8s  %s\n", r.Time.Format("15:04:05.000Z"), r.Revision, r.Type, printable(r.Key))
}

func newWatch(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch [RESOURCE | /KEY-PREFIX]",
		Short: "Print changes as they are committed",
		Long: `Print changes as they are committed, in order, until interrupted. With -o json
each comes with its object, in which the values of a Secret are hidden. Rather
than miss a change it fails, as after a write with SQL or if its output is slow.

It reads the change stream as an apiserver does, and Spanner allows 20 readers.`,
		Example: `  spannerstore watch
  spannerstore watch pods -n kube-system -o json | jq .object.status.phase`,
		Args: takes(0, 1),
	}
	out := addOutput(cmd, formatText)
	selector := addListSelector(cmd, g)
	selector.addShowSecrets(cmd)
	selector.mayBeAbsent = true
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return g.withEngine(cmd.Context(), func(database *engine.Engine) error {
			selected, err := selector.selectIn(cmd, database, args)
			if err != nil {
				return err
			}
			if err := selected.AsPrefix(); err != nil {
				return err
			}
			queue := selected.NewQueue()
			if err := database.Follow(cmd.Context(), queue); err != nil {
				return err
			}
			cmd.PrintErrln("Watching " + printable(selected.Start))
			return queue.Drain(cmd.Context(), func(change table.Change) error {
				return out.print(cmd, describeChange(change, out.format, selector.showSecrets))
			})
		})
	}
	return cmd
}
