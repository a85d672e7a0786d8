package restore

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// noteEvent is given the whole cluster's changes, in any order. Those outside the request matter too: an
// object that the garbage collector deleted shows that the collector remembers its owner.
func (s *survey) noteEvent(change history.Change) {
	before := s.open(change.Key, change.Previous)
	s.noteOwnersOf(before)
	s.reconfigured = s.reconfigured || s.showsReconfiguration(change, before)
	if !s.file.Has(entryChanged + change.Key) {
		return
	}
	switch {
	case change.External, change.Kind == table.Created:
		s.putLatest(entryCreated+change.Key, change.Revision, change.Value)
	case before.Readable() && !before.Terminating() && (change.Kind == table.Deleted || s.open(change.Key, change.Value).Terminating()):
		s.putLatest(entryLast+rules.KeptPart(before.Meta().UID)+change.Key, change.Revision, change.Previous)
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

func (s *survey) showsReconfiguration(change history.Change, before *stored.Object) bool {
	switch {
	case change.Kind == table.Deleted:
		return false
	case kubekeys.IsApiserverIdentity(change.Key[len(s.Prefix):]):
		after := s.open(change.Key, change.Value)
		return after.Encrypted() || after.Text("spec", "holderIdentity") != before.Text("spec", "holderIdentity")
	default:
		return change.Kind == table.Updated && stored.Encryption(change.Value) != before.Key
	}
}

func (s *survey) Reconfigured() bool { return s.gap || s.reconfigured }

func (s *survey) noteOwnersOf(object *stored.Object) {
	for _, owner := range object.Meta().OwnerReferences {
		if fact := entryOwner + rules.KeptPart(owner.UID); !s.file.Has(fact) {
			s.put(fact, nil)
		}
	}
}

func (s *survey) readHistory(wanted func(key string) bool, note func(history.Change)) {
	visit := func(change history.Change) error {
		note(change)
		return s.err
	}
	err := s.past.Gather(s.ctx, s.At, wanted, visit)
	// Versions can be kept for longer than the stream.
	if refusal, refused := errors.AsType[*history.OutOfReachError](err); refused {
		s.gap = true
		err = s.past.Gather(s.ctx, revision.FromTime(refusal.Earliest).Last(), wanted, visit)
	}
	s.fail(err)
}

// requireExistence fails for a mistyped name, which would otherwise give an empty plan and no error.
func (s *survey) requireExistence() {
	existed := slices.ContainsFunc(s.MustExist, func(key string) bool { return s.pairAt(key) != pair{} })
	if !existed {
		s.readHistory(func(key string) bool { return slices.Contains(s.MustExist, key) }, func(history.Change) { existed = true })
	}
	if !existed {
		at := s.locate(s.MustExist[len(s.MustExist)-1])
		s.fail(fmt.Errorf("%s has not existed at or since that time; check the name with `spannerstore ls %s`, or find when it existed with `spannerstore history --since 1d`",
			at.Arguments(), stored.ShellWord(at.Resource.Name)))
	}
}
