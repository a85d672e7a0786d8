package restore

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// fewObjects is how many a command names one by one, if their namespace would do as well.
const fewObjects = 5

// Adviser finds the command that undoes an action.
type Adviser struct {
	Cluster *engine.Inspection
	Journal *incident.Journal
	Catalog stored.Catalog
	Opener  incident.Opener
	// Flags lead a command to the cluster.
	Flags []string
}

// CommandLine returns a restore that goes back to a revision. The words are quoted already.
func CommandLine(at revision.Revision, words ...string) string {
	return strings.Join(append([]string{fmt.Sprint("spannerstore restore --at ", int64(at))}, words...), " ")
}

// Advice has either a command, or a sentence that says why there is none.
type Advice struct {
	Command, WhyNot string
	// Skips counts the objects that the command's plan leaves.
	Skips int
}

// candidate is a restore, and the arguments that ask for it.
type candidate struct {
	Request
	arguments string
}

// Undo returns a command that undoes an action and no other. It makes that command's plan, so that it gives none that would do nothing.
func (a Adviser) Undo(ctx context.Context, action *incident.Action) (Advice, error) {
	switch command, latest := action.HelmUndo(); {
	case command != "" && latest:
		return Advice{Command: command}, nil
	case command != "":
		return Advice{WhyNot: "Helm has changed the release again since, and can undo only its latest change alone."}, nil
	}
	for _, c := range a.candidates(action) {
		if a.undoesOnly(c.Request, action) {
			return a.try(ctx, c, action)
		}
	}
	return Advice{WhyNot: "Others changed the same objects at the same time, and no flag tells their changes apart."}, nil
}

// candidates returns the shortest commands first.
func (a Adviser) candidates(action *incident.Action) (found []candidate) {
	named := candidate{Request: Request{
		Prefix: a.Opener.Prefix, Keyring: a.Opener.Keyring, Catalog: a.Catalog, At: action.First - 1, Named: true, Prune: action.Created(),
		Command: CommandLine(action.First-1, a.Flags...), Choice: &Choice{Until: action.Last, journal: a.Journal},
	}}
	var scope objects.Scope
	namespaces := sets.New[string]()
	for _, at := range action.Objects() {
		scope.AddObject(named.Prefix + at.Key())
		namespaces.Insert(at.Namespace)
	}
	named.Keys, named.Selects, named.arguments = scope.Ranges(), scope.Contains, a.name(action.Objects())
	found = []candidate{named, named.byManager(action.Author.Manager)}
	if len(action.Objects()) <= fewObjects {
		return found
	}
	wide := named
	wide.Keys, wide.Named = []table.Range{table.Prefix(wide.Prefix)}, false
	wide.Selects, wide.arguments = func(string) bool { return true }, "--all"
	if namespace := action.Objects()[0].Namespace; namespaces.Len() == 1 && namespace != "" {
		inNamespace := objects.Selection{Query: objects.Query{Prefix: wide.Prefix, Namespace: namespace}, Start: wide.Prefix}
		wide.Selects, wide.arguments = inNamespace.Contains, "-n "+stored.ShellWord(namespace)
	}
	return append([]candidate{wide.byManager(action.Author.Manager)}, found...)
}

// byManager changes nothing for a name that the flag could not take.
func (c candidate) byManager(manager string) candidate {
	if manager != "" && !strings.ContainsAny(manager, `,"`) {
		c.Choice = &Choice{Until: c.Choice.Until, Managers: []string{manager}, journal: c.Choice.journal}
		c.arguments += " --manager=" + stored.ShellWord(manager)
	}
	return c
}

// name returns the arguments for some objects. One command has only one namespace, and any other needs keys.
func (a Adviser) name(all []stored.Location) string {
	var words []string
	namespace := ""
	for _, at := range all {
		defined, err := a.Catalog.Find(at.Resource.Name)
		known := err == nil && defined.Resource == at.Resource && at.Name != "" && defined.ClusterScoped == (at.Namespace == "")
		if known && (at.Namespace == "" || namespace == "" || at.Namespace == namespace) {
			words, namespace = append(words, at.String()), cmp.Or(namespace, at.Namespace)
		} else {
			words = append(words, stored.ShellWord(a.Opener.Prefix+strings.TrimSuffix(at.Key(), "/")))
		}
	}
	if namespace != "" {
		words = append(words, "-n", stored.ShellWord(namespace))
	}
	return strings.Join(words, " ")
}

func (a Adviser) undoesOnly(request Request, action *incident.Action) bool {
	for entry := range a.Journal.CausedBetween(request.At, request.Choice.Until) {
		if request.undoes(entry) != (entry.Cause.Action == action.Number) {
			return false
		}
	}
	return true
}

func (a Adviser) try(ctx context.Context, c candidate, action *incident.Action) (Advice, error) {
	if _, err := c.LeaveOutParts(a.Cluster); err != nil {
		return Advice{WhyNot: "Its keys have been imported or dropped since."}, nil
	}
	plan, err := NewPlan(ctx, a.Cluster, c.Request)
	if err != nil {
		return Advice{}, err
	}
	defer plan.Close()
	if c.Prune {
		c.arguments += " --prune"
	}
	if plan.Writes() > 0 {
		words := append([]string{fmt.Sprint("--until ", int64(c.Choice.Until)), c.arguments}, a.Flags...)
		return Advice{Command: CommandLine(c.At, words...), Skips: plan.Counts[rules.Leave]}, nil
	}
	// What the author wrote says more than what followed from it.
	var direct, other string
	written := sets.New(action.Objects()...)
	err = plan.Each(func(skipped Write) error {
		reason := fmt.Sprintf("%s: %s", skipped.at, skipped.Reason)
		if other = cmp.Or(other, reason); written.Has(skipped.at) {
			direct = cmp.Or(direct, reason)
		}
		return nil
	})
	return Advice{WhyNot: cmp.Or(direct, other, "Nothing of it is left to undo.")}, err
}
