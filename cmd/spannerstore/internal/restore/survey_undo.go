package restore

import (
	"encoding/json"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// When only some changes are undone, the past is one that never was: the present without those changes. This file works it out.

// Choice picks, among the changes after a request's time, those to undo.
type Choice struct {
	Until revision.Revision
	// Managers, unless there are none, made the changes.
	Managers []string
	// Audit may be nil.
	Audit *incident.AuditLog
	// Namespace, unless it is empty, is the only one that the request can reach.
	Namespace string

	// journal is nil unless several plans share it.
	journal *incident.Journal
}

// picks does not look at the scope.
func (r *Request) picks(entry incident.Entry) bool {
	cause := entry.Cause
	return r.At < cause.Revision && cause.Revision <= r.Choice.Until && (len(r.Choice.Managers) == 0 || incident.IsOneOf(cause.Manager, r.Choice.Managers))
}

// undoes reports whether a change is picked, and either it or its cause is in the scope.
func (r *Request) undoes(entry incident.Entry) bool {
	return r.picks(entry) && !r.leavesOut(entry.Key) && (r.covers(entry.Key) || r.covers(entry.Cause.Key))
}

// reversal is what a survey keeps of a rules.Reversal.
type reversal struct {
	rules.Undo
	Recreated bool
}

func (s *survey) readJournal() (err error) {
	if s.journal = s.Choice.journal; s.journal == nil {
		s.journal, err = incident.ReadJournal(s.ctx, s.past, incident.Reading{
			Opener: s.opener(), After: s.At, Namespace: s.Choice.Namespace, Selects: s.covers, Managers: s.Choice.Managers, Audit: s.Choice.Audit,
		})
	}
	return err
}

// reverseChoice gives a past to each key that has a chosen change. Deletions outside the scope get one too, so that the plan can name them.
func (s *survey) reverseChoice() {
	s.reconfigured = s.journal.Reconfigured > s.At
	for name, definition := range s.journal.Deleted {
		if _, known := s.Catalog[name]; !known {
			s.Catalog[name] = definition
		}
	}
	for entry := range s.journal.CausedBetween(s.At, s.Choice.Until) {
		switch {
		case s.undoes(entry):
			s.noteChosen(entrySelected, entry)
		case s.picks(entry) && entry.Verb == incident.Deleted:
			s.noteChosen(entryDeleted, entry)
		case entry.Direct() && entry.Author.Manager == "" && s.covers(entry.Key) && len(s.Choice.Managers) > 0:
			s.unnamed++
		}
	}
	for key := range s.keysOf(entrySelected) {
		s.reverse(key, s.lastChosen(entrySelected+key), s.undoes)
	}
	for key := range s.keysOf(entryDeleted) {
		if !s.selects(key) {
			s.reverse(key, s.lastChosen(entryDeleted+key), func(entry incident.Entry) bool { return s.picks(entry) && entry.Verb == incident.Deleted })
		}
	}
}

func (s *survey) noteChosen(kind string, entry incident.Entry) {
	s.put(kind+entry.Key, table.EncodeNumber(int64(max(entry.Revision, s.lastChosen(kind+entry.Key)))))
}

func (s *survey) lastChosen(entry string) revision.Revision {
	if value, found := s.file.Get(entry); found {
		return revision.Revision(table.DecodeNumber(value))
	}
	return 0
}

// reverse takes the revision of the key's last change that is chosen.
func (s *survey) reverse(key string, last revision.Revision, chosen func(incident.Entry) bool) {
	r := rules.Reversal{Forced: s.Force && s.covers(key)}
	var p pair
	begun, skipped := false, false
	// A summary would otherwise read the rest of a busy key's changes once for each of them.
	skip := func(entry incident.Entry) bool {
		skipped = entry.Revision > last && r.Settled()
		return skipped
	}
	for entry, raw := range s.journal.Skipping(key, s.At, skip) {
		skipped = false
		if begun = begun || chosen(entry); !begun {
			continue
		}
		if raw.External && !s.recall(&raw) {
			s.keep(key, pair{Left: &history.Row{Unknown: true}})
			return
		}
		c := s.opener().Open(s.ctx, raw)
		s.noteEncryption(c.Before)
		s.noteEncryption(c.After)
		if c.Before != nil || c.After != nil {
			r.Add(rules.Change{Before: c.Before, After: c.After, Chosen: chosen(entry), Direct: entry.Direct(), ByRestore: entry.ByRestore(), By: entry.Author.String()})
		}
		p.Right = nil
		if raw.Kind != table.Deleted {
			p.Right = &history.Row{Row: table.Row{Key: key, Value: raw.Value, Revision: raw.Revision}}
		}
		if entry.Verb == incident.Edited {
			// A row that was written with SQL can have any revision.
			p.Right = s.liveRow(key)
		}
	}
	if skipped {
		r.JumpTo(nil)
		if p.Right = s.liveRow(key); p.Right != nil {
			r.JumpTo(s.open(key, p.Right.Value))
		}
	}
	if past := r.Past(); past != nil {
		p.Left = &history.Row{Row: table.Row{Key: key, Value: s.seal(key, past, p.Right)}}
	}
	if r.Last != nil {
		s.putLatest(entryLast+rules.KeptPart(r.Last.Meta().UID)+key, 0, s.seal(key, r.Last, nil))
	}
	encoded, _ := json.Marshal(reversal{r.Undo, r.Recreated}) // It has only text and truth values.
	s.put(entryReversal+key, encoded)
	s.keep(key, p)
}

// seal returns the live row's own bytes if they contain the object, as no two encryptions are alike.
func (s *survey) seal(key string, object *stored.Object, live *history.Row) []byte {
	if live != nil && string(s.open(key, live.Value).Value) == string(object.Value) {
		return live.Value
	}
	value, err := s.Keyring.Seal(s.ctx, s.locate(key).Resource, key, object)
	s.fail(err)
	return value
}

func (s *survey) liveRow(key string) *history.Row {
	row, err := s.now.Get(s.ctx, key)
	s.fail(err)
	return row
}

// recall gives a change that was made with SQL its values, if Spanner still has those versions.
func (s *survey) recall(change *history.Change) bool {
	var rows [2]*table.Row
	for i, at := range []revision.Timestamp{change.Revision.Timestamp() - 1, change.Revision.Timestamp()} {
		then, err := s.past.At(s.ctx, at.Time())
		if err == nil {
			rows[i], err = then.Present.First(s.ctx, table.Single(change.Key))
		}
		if err != nil {
			return false
		}
	}
	before, after := rows[0], rows[1]
	switch {
	case before != nil && after != nil:
		change.Kind, change.Previous, change.Value = table.Updated, before.Value, after.Value
	case before != nil:
		change.Kind, change.Previous = table.Deleted, before.Value
	case after != nil:
		change.Kind, change.Value = table.Created, after.Value
	default:
		return true
	}
	change.External = false
	return true
}

// keepAsDeleted makes the rules see that another action has deleted a Namespace or a definition, so that no object returns without it.
func (s *survey) keepAsDeleted(key string) {
	var before []byte
	for _, change := range s.journal.Of(key, s.At) {
		before = change.Previous
	}
	if before != nil {
		s.keep(key, pair{Left: &history.Row{Row: table.Row{Key: key, Value: before}}})
	}
}

// differingByChoice adds what others have put below the objects that the chosen changes made. Without those, it would not have that owner.
func (s *survey) differingByChoice(yield func(rules.Case) bool) {
	for key := range s.keysOf(entryChanged) {
		c := s.caseOf(key, s.pairAt(key))
		if !yield(c) {
			return
		}
		if c.Past != nil || c.Live.Meta().UID == "" {
			continue
		}
		adopted := s.journal.Adopted(c.Live.Meta().UID)
		for _, key := range slices.Sorted(maps.Keys(adopted)) {
			dependent := s.caseOf(key, s.pairAt(key))
			dependent.NewerOwners = adopted[key]
			if !yield(dependent) {
				return
			}
		}
	}
}

// withoutChoice yields the keys of a range as they would be without the chosen changes, and as they are.
func (s *survey) withoutChoice(keys table.Range) iter.Seq2[pair, error] {
	reversed := func(yield func(table.Row, error) bool) {
		for entry := range s.file.From(entryChanged + keys.Start) {
			key, changed := strings.CutPrefix(entry, entryChanged)
			if !changed || !keys.Contains(key) || !yield(table.Row{Key: key}, nil) {
				return
			}
		}
	}
	return func(yield func(pair, error) bool) {
		for found, err := range table.Join(reversed, s.now.Rows(s.ctx, keys)) {
			p := pair{Left: found.Right, Right: found.Right}
			if found.Left != nil {
				p = s.pairAt(found.Key)
			}
			p.Key = found.Key
			if !yield(p, err) {
				return
			}
		}
	}
}
