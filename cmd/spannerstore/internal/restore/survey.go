package restore

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"iter"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// pair is a key then, on the left, and now.
type pair = table.Pair[history.Row, history.Row]

// survey is the rules.Cluster of one plan. It reads the past and the present, and what happened between them.
type survey struct {
	Request
	ctx  context.Context
	past *engine.Inspection
	// then is nil with a Choice, and journal without one.
	then, now *history.State
	journal   *incident.Journal
	// err is the first failure. The rules cannot fail, so their verdicts count only while it is nil.
	err error

	file *spool.Map
	// alsoRevived has the keys of the deleted Namespaces and definitions that are outside the request, and that its objects need.
	alsoRevived sets.Set[string]
	// gap means that the change stream does not reach back as far as the past. unread means that none of it was read.
	gap, unread bool
	// reconfigured means that history shows an apiserver's start, or a value that moved to another encryption key.
	reconfigured bool

	// undecryptedKey names the encryption key of a value that the keyring could not decrypt.
	undecryptedKey string
	decryptedAny   bool

	// These are the plan's Missing and Unnamed.
	missing []stored.Location
	unnamed int
}

// reads reports whether the rules may ask about a key.
func (s *survey) reads(key string) bool {
	return strings.HasPrefix(key, s.Prefix) && (s.covers(key) || !s.locate(key).Resource.IsBookkeeping())
}

// selects reports whether the restore is to bring a key back.
func (s *survey) selects(key string) bool {
	if s.Choice != nil {
		return s.file.Has(entrySelected + key)
	}
	return s.covers(key)
}

// keysOf yields the keys of one kind of entry.
func (s *survey) keysOf(kind string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for entry := range s.file.From(kind) {
			if key, ofKind := strings.CutPrefix(entry, kind); !ofKind || s.err != nil || !yield(key) {
				return
			}
		}
	}
}

func (s *survey) fail(err error) { s.err = cmp.Or(s.err, err) }

func (s *survey) put(entry string, value []byte) {
	if s.err == nil {
		s.err = s.file.Put(entry, value)
	}
}

func (s *survey) pairs(keys table.Range) iter.Seq2[string, pair] {
	return func(yield func(string, pair) bool) {
		all := s.withoutChoice(keys)
		if s.Choice == nil {
			all = table.Join(s.then.Rows(s.ctx, keys), s.now.Rows(s.ctx, keys))
		}
		for p, err := range all {
			s.fail(err)
			if s.err != nil || !yield(p.Key, p) {
				return
			}
		}
	}
}

// covered yields the pairs that are selected, and then those of alsoRevived.
func (s *survey) covered(yield func(string, pair) bool) {
	for key := range s.keysOf(entrySelected) {
		if !yield(key, s.pairAt(key)) {
			return
		}
	}
	for i := 0; s.Choice == nil && i < len(s.Keys); i++ {
		for key, p := range s.pairs(s.Keys[i]) {
			if s.covers(key) && !yield(key, p) {
				return
			}
		}
	}
	for _, key := range sets.List(s.alsoRevived) {
		if s.err != nil || !yield(key, s.pairAt(key)) {
			return
		}
	}
}

func (s *survey) findChanges() {
	needed, empty, needsHistory := sets.New[stored.Location](), true, false
	for key, p := range s.covered {
		empty = false
		if p.Left == nil || p.Right != nil && bytes.Equal(p.Left.Value, p.Right.Value) {
			continue
		}
		c := s.noteChange(key, p)
		needsHistory = needsHistory || c.Live == nil || c.Live.Encrypted() || c.Past.Encrypted() || c.Live.Terminating()
		if c.Live == nil {
			needed.Insert(c.NamespaceAndDefinition()...)
		}
	}
	for at := range needed {
		key := s.Prefix + at.Key()
		switch p := s.pairAt(key); {
		case p.Right != nil, s.selects(key):
		case p.Left != nil:
			s.alsoRevived.Insert(key)
			s.noteChange(key, p)
		case s.Choice != nil:
			s.keepAsDeleted(key)
		}
	}
	s.findMissing(empty && s.unnamed == 0)
	if needsHistory && s.Choice == nil {
		s.readHistory(func(key string) bool { return strings.HasPrefix(key, s.Prefix) }, s.noteEvent)
	}
}

// keep stores a key's pair, so that it is not read again.
func (s *survey) keep(key string, p pair) {
	encoded, err := json.Marshal(p)
	s.fail(err)
	s.put(entryChanged+key, encoded)
}

func (s *survey) noteChange(key string, p pair) rules.Case {
	s.keep(key, p)
	c := s.caseOf(key, p)
	s.noteOwnersOf(c.Past)
	if c.Resource == stored.CustomResourceDefinitions {
		s.Catalog.AddCustom(c.Name, c.Past)
	}
	return c
}

func (s *survey) pairAt(key string) (p pair) {
	if encoded, found := s.file.Get(entryChanged + key); found {
		s.fail(json.Unmarshal(encoded, &p))
		return p
	}
	for _, p = range s.pairs(table.Single(key)) {
		break
	}
	return p
}

func (s *survey) open(key string, value []byte) *stored.Object {
	object := s.Request.open(s.ctx, key, value)
	s.noteEncryption(object)
	return object
}

func (s *survey) noteEncryption(object *stored.Object) {
	switch {
	case object == nil:
	case object.Encrypted():
		s.undecryptedKey = object.Key
	case object.Key != "":
		s.decryptedAny = true
	}
}

func (s *survey) caseOf(key string, p pair) rules.Case {
	c := rules.Case{Location: s.locate(key), Selected: s.selects(key) || s.alsoRevived.Has(key), Forced: s.Force && s.covers(key)}
	var reversed reversal
	if encoded, found := s.file.Get(entryReversal + key); found {
		s.fail(json.Unmarshal(encoded, &reversed))
		c.Undo = reversed.Undo
	}
	if p.Right != nil {
		c.Live = s.open(key, p.Right.Value)
	}
	if p.Left == nil {
		return c
	}
	if p.Right != nil && bytes.Equal(p.Left.Value, p.Right.Value) {
		c.Past = c.Live
		return c
	}
	c.Past, c.Unknown = s.open(key, p.Left.Value), p.Left.Unknown
	uid := rules.KeptPart(c.Past.Meta().UID)
	c.Owner = s.file.Has(entryOwner+uid) || s.journal != nil && uid != "" && s.journal.IsOwner(uid) || s.unread && s.mayOwn(c)
	if last, found := s.latest(entryLast + uid + key); found {
		c.Last = s.open(key, last)
	}
	// An object that was created with the past value is the same object: an earlier restore revived it.
	created, found := s.latest(entryCreated + key)
	c.Recreated = s.gap || reversed.Recreated || found && !bytes.Equal(created, p.Left.Value)
	return c
}

func (s *survey) Case(at stored.Location) rules.Case {
	key := s.Prefix + at.Key()
	return s.caseOf(key, s.pairAt(key))
}

func (s *survey) Cases(prefix string) iter.Seq[rules.Case] {
	return func(yield func(rules.Case) bool) {
		for key, p := range s.pairs(table.Prefix(s.Prefix + prefix)) {
			if !yield(s.caseOf(key, p)) {
				return
			}
		}
	}
}

func (s *survey) Differing() iter.Seq[rules.Case] {
	if s.Choice == nil {
		return s.Cases("")
	}
	return s.differingByChoice
}

func (s *survey) Live(prefix string) iter.Seq2[stored.Location, *stored.Object] {
	return func(yield func(stored.Location, *stored.Object) bool) {
		for row, err := range s.now.Rows(s.ctx, table.Prefix(s.Prefix+prefix)) {
			s.fail(err)
			if s.err != nil || !yield(s.locate(row.Key), s.open(row.Key, row.Value)) {
				return
			}
		}
	}
}

func (s *survey) CurrentKey(resource stored.Resource) string {
	name, err := s.Keyring.CurrentKey(s.ctx, resource)
	s.fail(err)
	return name
}
