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
	opener := Opener{selected.Prefix, selected.Keyring}
	err := selected.Cluster.Changes(ctx, selected.Since(), selected.Contains, func(raw history.Change) error {
		if raw.Revision > s.Until {
			return errReachedEnd
		}
		change := opener.Open(ctx, raw)
		var author Author
		if s.Who || s.Audit != nil || len(s.Managers) > 0 {
			author = AuthorOf(change, s.Audit)
		}
		if !s.passes(author, func(verb Verb) bool { return verb == change.verbOfKey() }) {
			return nil
		}
		return visit(raw, change, author)
	})
	if errors.Is(err, errReachedEnd) {
		return nil
	}
	return err
}

var errReachedEnd = errors.New("the period has ended")

// Actions returns those of a summary that pass.
func (s Search) Actions(summary *Summary) []*Action {
	return slices.DeleteFunc(slices.Clone(summary.Actions), func(a *Action) bool { return !a.selected || a.First > s.Until || !s.passes(a.Author, a.did) })
}

func (s Search) passes(author Author, did func(Verb) bool) bool {
	hasType := func(word string) bool { return did(verbs[normalize(word)]) }
	if len(s.Types) > 0 && !slices.ContainsFunc(s.Types, hasType) {
		return false
	}
	return len(s.Managers) == 0 || IsOneOf(author.Manager, s.Managers)
}

func normalize(word string) string { return strings.ToLower(strings.TrimSpace(word)) }
