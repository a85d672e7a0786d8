package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/feed"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// watchBacklog is how many changes may wait for a slow reader of the output.
const watchBacklog = 10000

var (
	errOutputTooSlow = errors.New("changes came faster than the output was read, so some would be missed")
	errFellBehind    = errors.New("the watch fell behind by more than version retention, so some changes would be missed; list and watch again")
	errDiscontinued  = errors.New("history was reset by an import, a restore or an edit with SQL, so some changes would be missed; list and watch again")

	eventTypes = map[table.Kind]watch.EventType{table.Created: watch.Added, table.Updated: watch.Modified, table.Deleted: watch.Deleted}
)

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
each comes with its object, in which the values of a Secret are hidden.

It reads the change stream as an apiserver does, and Spanner allows 20 readers.`,
		Example: `  spannerstore watch
  spannerstore watch pods -n kube-system -o json | jq .object.status.phase`,
		Args: takes(0, 1),
	}
	out := addOutput(cmd, formatText)
	selector := addListSelector(cmd, g)
	var showSecrets bool
	addShowSecrets(cmd, &showSecrets)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return g.withEngine(cmd.Context(), func(database *engine.Engine) error {
			if err := selector.resolve(cmd, database, args); err != nil {
				return err
			}
			// The cluster need not exist yet.
			cluster, err := database.Inspect(cmd.Context(), selector.prefix.String())
			if err != nil {
				return err
			}
			named, err := selector.targetOf(cmd.Context(), cluster.Past, args)
			if err != nil {
				return err
			}
			start, err := selector.listed(named)
			if err != nil {
				return err
			}
			queue := newChangeQueue(table.Prefix(start))
			if err := database.Follow(cmd.Context(), queue, feed.Options{NoStandingQuery: g.connection.Emulated()}); err != nil {
				return err
			}
			cmd.PrintErrln("Watching " + printable(start))
			return queue.drain(cmd.Context(), func(change table.Change) error {
				return out.print(cmd, describeChange(change, out.format, showSecrets))
			})
		})
	}
	return cmd
}

// changeQueue is a feed.Sink that keeps the changes to some keys, so that the
// feed never waits for the output.
type changeQueue struct {
	keys    table.Range
	changes chan table.Change
	started bool
	// ended is set before changes is closed.
	ended error
}

func newChangeQueue(keys table.Range) *changeQueue {
	return &changeQueue{keys: keys, changes: make(chan table.Change, watchBacklog)}
}

func (q *changeQueue) Publish(changes []table.Change, _ revision.Revision) {
	for _, change := range changes {
		if q.ended != nil || !q.keys.Contains(change.Key) {
			continue
		}
		select {
		case q.changes <- change:
		default:
			q.end(errOutputTooSlow)
		}
	}
}

func (q *changeQueue) SkipChangesUpTo(revision.Revision) {
	// The first call only says where the feed starts.
	if q.started {
		q.end(errFellBehind)
	}
	q.started = true
}

func (q *changeQueue) EndWatchesBelow(revision.Revision) { q.end(errDiscontinued) }

func (q *changeQueue) end(cause error) {
	if q.ended == nil {
		q.ended = cause
		close(q.changes)
	}
}

// drain returns nil when ctx ends, which is how a user stops a watch.
func (q *changeQueue) drain(ctx context.Context, visit func(table.Change) error) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case change, open := <-q.changes:
			if !open {
				return q.ended
			}
			if err := visit(change); err != nil {
				return err
			}
		}
	}
}
