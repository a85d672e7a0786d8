package restore

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// noteEvent is given the whole cluster's changes, in any order. Those outside the request matter too: an
// object that the garbage collector deleted shows that the collector remembers its owner.
func (s *survey) noteEvent(change history.Change) {
	c := s.opener().Open(s.ctx, change)
	s.noteEncryption(c.Before)
	s.noteOwnersOf(c.Before)
	c.AddDeletedDefinition(s.Catalog)
	s.reconfigured = s.reconfigured || c.ShowsReconfiguration()
	if !s.file.Has(entryChanged + change.Key) {
		return
	}
	switch {
	case change.External, change.Kind == table.Created:
		s.putLatest(entryCreated+change.Key, change.Revision, change.Value)
	case c.Before.Readable() && !c.Before.Terminating() && c.Verb() == incident.Deleted:
		s.putLatest(entryLast+rules.KeptPart(c.Before.Meta().UID)+change.Key, change.Revision, change.Previous)
	}
}

// putLatest adds a version of a fact, in such a way that the latest sorts first.
func (s *survey) putLatest(fact string, rev revision.Revision, value []byte) {
	s.put(fmt.Sprintf("%s\x00%019d", fact, math.MaxInt64-rev), value)
}

func (s *survey) latest(fact string) (value []byte, found bool) {
	entry, value, _ := s.file.Next(fact + "\x00")
	return value, strings.HasPrefix(entry, fact+"\x00")
}

func (s *survey) Reconfigured() bool { return s.gap || s.reconfigured }

func (s *survey) noteOwnersOf(object *stored.Object) {
	for _, owner := range object.Meta().OwnerReferences {
		if fact := entryOwner + rules.KeptPart(owner.UID); !s.file.Has(fact) {
			s.put(fact, nil)
		}
	}
}

// mayOwn reports whether controllers make objects for one like this. Without history, nothing else tells whether it owned any.
func (s *survey) mayOwn(c rules.Case) bool {
	custom := !s.Catalog[c.Resource.Name].BuiltIn
	return custom || c.Resource == stored.Services || c.Past.Has("spec", "template") || c.Past.Has("spec", "jobTemplate")
}

func (s *survey) readHistory(wanted func(key string) bool, note func(history.Change)) {
	visit := func(change history.Change) error {
		note(change)
		return s.err
	}
	var err error = &history.OutOfReachError{}
	if s.At != 0 {
		err = s.past.Gather(s.ctx, s.At, wanted, visit)
	}
	switch refusal, refused := errors.AsType[*history.OutOfReachError](err); {
	case !refused:
		s.fail(err)
	case s.File != nil:
		// All of the stream would be slow to read, and still tell only a part.
		s.gap, s.unread = true, true
	default:
		// Versions can be kept for longer than the stream.
		s.gap = true
		s.fail(s.past.Gather(s.ctx, revision.FromTime(refusal.Earliest).Last(), wanted, visit))
	}
}

// findMissing finds mistyped names, which would otherwise give an empty plan and no error. empty means that the scope has no keys.
func (s *survey) findMissing(empty bool) {
	named := s.Objects
	if empty && s.Namespace != "" {
		named = append(slices.Clip(named), []string{s.Prefix + stored.Namespaces.Key("", s.Namespace)})
	}
	unseen := sets.New[string]()
	for _, keys := range named {
		if !slices.ContainsFunc(keys, func(key string) bool { return s.file.Has(entryChanged+key) || s.pairAt(key) != pair{} }) {
			unseen.Insert(keys...)
		}
	}
	if unseen.Len() > 0 && s.File == nil {
		s.readHistory(unseen.Clone().Has, func(change history.Change) { unseen.Delete(change.Key) })
	}
	for _, keys := range named {
		if unseen.HasAll(keys...) {
			s.missing = append(s.missing, s.locate(keys[len(keys)-1]))
		}
	}
}
