package cli

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pmezard/go-difflib/difflib"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/past"
)

const (
	defaultSince = "1h"
	// externalWrite is the type of a change made with SQL.
	externalWrite watch.EventType = "SQL"
	// microseconds is all of a commit's time, so that --at with it includes the commit.
	microseconds = "2006-01-02T15:04:05.000000Z07:00"
)

type historyReport struct {
	changeReport
	Diff string `json:"diff,omitempty"`
}

func (r historyReport) text() string {
	return fmt.Sprintf("%s  %d  %-8s  %s\n%s", r.Time.Format(microseconds), r.Revision, r.Type, printable(r.Key), r.Diff)
}

func newHistory(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history [RESOURCE [NAME] | /KEY]",
		Short: "Print past changes, oldest first",
		Long: `Print the changes to an object, a resource, a namespace or the cluster, oldest
first. With -o json each comes with its object.

It reaches back as far as the change stream does, a day by default, and covers
deleted objects. A key that ends in a slash stands for all the keys under it.`,
		Example: `  spannerstore history cm settings -n shop --since 2h --diff

  # What happened here?
  spannerstore history -n shop --since 20m`,
		Args: takes(0, 2),
	}
	out := addOutput(cmd, formatText)
	selector := addListSelector(cmd, g)
	selector.from = addTimeFlag(cmd, "since", "show the changes after this, "+defaultSince+" by default")
	cobra.CheckErr(selector.from.Set(defaultSince))
	withDiff := cmd.Flags().Bool("diff", false, "show what each change did to the object")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withHistory(cmd.Context(), args, func(_ *kv.Store, history *past.History, named target) error {
			since, found := history.NotBeforeOrigin(selector.from.locate(history.Now())), false
			err := history.Changes(cmd.Context(), since, selector.selection(named).contains, func(change past.Change) error {
				found = true
				return out.print(cmd, describePastChange(change, out.format, *withDiff))
			})
			if err == nil && !found {
				cmd.PrintErrf("There are no such changes since %s.\n", since.Timestamp().Time().Format(time.RFC3339))
			}
			return err
		})
	}
	return cmd
}

func describePastChange(change past.Change, as format, withDiff bool) historyReport {
	if change.External {
		return historyReport{changeReport: changeReport{Type: externalWrite, Key: change.Key, moment: momentOf(change.Revision)}}
	}
	r := historyReport{changeReport: describeChange(change.Change, as)}
	if withDiff {
		var err error
		if r.Diff, err = diff(change.Previous, change.Value); err != nil {
			r.Diff = fmt.Sprintf("(no diff: %v)\n", err)
		}
	}
	return r
}

// diff compares two values as YAML. Nil stands for an object that does not exist.
func diff(before, after []byte) (string, error) {
	var sides [2][]string
	for i, value := range [][]byte{before, after} {
		if value == nil {
			continue
		}
		object, err := stored.Decode(value)
		if err != nil {
			return "", err
		}
		// As in kubectl diff: they repeat each change at greater length.
		object.SetManagedFields(nil)
		text, err := yaml.Marshal(object.Object)
		if err != nil {
			return "", err
		}
		sides[i] = slices.Collect(strings.Lines(string(text)))
	}
	return difflib.GetUnifiedDiffString(difflib.UnifiedDiff{A: sides[0], B: sides[1], Context: 3})
}
