package incident

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// verbs has the types of change that a search can ask for.
var verbs = map[string]Verb{"added": Created, "modified": Changed, "deleted": Deleted, "sql": Edited}

// Search picks among the past changes to some objects.
type Search struct {
	Until revision.Revision
	// Types and Managers let every change pass if they are empty.
	Types, Managers []string
	// Who asks for the author of each change. So does an Audit, which may be nil.
	Who   bool
	Audit *AuditLog
}

// Validate refuses an unknown type.
func (s Search) Validate() error {
	for _, word := range s.Types {
		if verbs[normalize(word)] == "" {
			return fmt.Errorf("--type %q is none of added, modified, deleted and sql", word)
		}
	}
	return nil
}

// Changes visits those that pass, oldest first, each as it is stored and with its objects.
func (s Search) Changes(ctx context.Context, selected *objects.Selection, visit func(history.Change, Change, Author) error) error {
	return s.each(ctx, selected, func(raw history.Change, change Change) error {
		var author Author
		if s.Who || s.Audit != nil || len(s.Managers) > 0 {
			author = AuthorOf(change, s.Audit)
		}
		if !s.passes(author, func(verb Verb) bool { return verb == change.verbOfKey() }) {
			return nil
		}
		return visit(raw, change, author)
	})
}

// Summary folds all the changes into actions, and keeps the actions that pass.
func (s Search) Summary(ctx context.Context, selected *objects.Selection) (*Summary, error) {
	summary := NewSummary()
	err := s.each(ctx, selected, func(_ history.Change, change Change) error {
		summary.Add(change, AuthorOf(change, s.Audit))
		return nil
	})
	summary.Actions = slices.DeleteFunc(summary.Actions, func(a *Action) bool { return !s.passes(a.Author, a.did) })
	return summary, err
}

var errReachedEnd = errors.New("the period has ended")

func (s Search) each(ctx context.Context, selected *objects.Selection, visit func(history.Change, Change) error) error {
	err := selected.Cluster.Changes(ctx, selected.Since(), selected.Contains, func(raw history.Change) error {
		if raw.Revision > s.Until {
			return errReachedEnd
		}
		change := Change{Location: selected.Locate(raw.Key), Revision: raw.Revision}
		if !raw.External && raw.Kind != table.Created {
			change.Before = selected.Open(ctx, raw.Key, raw.Previous)
		}
		if !raw.External && raw.Kind != table.Deleted {
			change.After = selected.Open(ctx, raw.Key, raw.Value)
		}
		return visit(raw, change)
	})
	if errors.Is(err, errReachedEnd) {
		return nil
	}
	return err
}

// passes takes the manager "kubectl" to include "kubectl-patch" and the like.
func (s Search) passes(author Author, did func(Verb) bool) bool {
	hasType := func(word string) bool { return did(verbs[normalize(word)]) }
	hasManager := func(name string) bool { return strings.HasPrefix(normalize(author.Manager)+"-", normalize(name)+"-") }
	if len(s.Types) > 0 && !slices.ContainsFunc(s.Types, hasType) {
		return false
	}
	return len(s.Managers) == 0 || slices.ContainsFunc(s.Managers, hasManager)
}

func normalize(word string) string { return strings.ToLower(strings.TrimSpace(word)) }
