package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
)

// changeFilter is the flags that pick among changes. One that was not given passes all.
type changeFilter struct {
	types    changeTypes
	managers []string
}

func addChangeFilter(cmd *cobra.Command) *changeFilter {
	f := &changeFilter{}
	cmd.Flags().Var(&f.types, "type", "show only these kinds of change: added, modified, deleted or sql, with commas between")
	cmd.Flags().StringSliceVar(&f.managers, "manager", nil, "show only the changes by these field managers; kubectl includes kubectl-patch and the like")
	return f
}

func (f *changeFilter) passesChange(kind watch.EventType, author incident.Author) bool {
	return (len(f.types) == 0 || slices.Contains(f.types, kind)) && f.passesAuthor(author)
}

func (f *changeFilter) passesAction(action *incident.Action) bool {
	did := func(kind watch.EventType) bool { return action.Did(verbs[kind]) }
	return (len(f.types) == 0 || slices.ContainsFunc(f.types, did)) && f.passesAuthor(action.Author)
}

func (f *changeFilter) passesAuthor(author incident.Author) bool {
	return len(f.managers) == 0 || slices.ContainsFunc(f.managers, func(manager string) bool {
		return strings.HasPrefix(strings.ToLower(author.Manager)+"-", strings.ToLower(strings.TrimSpace(manager))+"-")
	})
}

var verbs = map[watch.EventType]incident.Verb{
	watch.Added: incident.Created, watch.Modified: incident.Changed, watch.Deleted: incident.Deleted, externalWrite: incident.Edited,
}

// changeTypes is the --type flag.
type changeTypes []watch.EventType

func (t *changeTypes) Type() string   { return "types" }
func (t *changeTypes) String() string { return "" }

// Set takes the words of a summary too.
func (t *changeTypes) Set(text string) error {
	for word := range strings.SplitSeq(text, ",") {
		word = strings.TrimSpace(word)
		known := len(*t)
		for kind, verb := range verbs {
			if strings.EqualFold(word, string(kind)) || strings.EqualFold(word, string(verb)) {
				*t = append(*t, kind)
			}
		}
		if len(*t) == known {
			return fmt.Errorf("%q is none of added, modified, deleted and sql", word)
		}
	}
	return nil
}
