package restore

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"iter"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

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
	ctx       context.Context
	past      *engine.Inspection
	then, now *history.State
	// err is the first failure. The rules cannot fail, so their verdicts count only while it is nil.
	err error

	file *spool.Map
	// alsoRevived has the keys of the deleted Namespaces and definitions that are outside the request, and that its objects need.
	alsoRevived sets.Set[string]
	// gap means that the change stream does not reach back as far as the versions.
	gap bool
	// reconfigured means that history shows an apiserver's start, or a value that moved to another encryption key.
	reconfigured bool

	// undecryptedKey names the encryption key of a value that the keyring could not decrypt.
	undecryptedKey string
	decryptedAny   bool
}

// reads reports whether the rules may ask about a key.
func (s *survey) reads(key string) bool {
	return s.covers(key) || strings.HasPrefix(key, s.Prefix) && !s.locate(key).Resource.IsBookkeeping()
}

func (s *survey) fail(err error) { s.err = cmp.Or(s.err, err) }

func (s *survey) put(entry string, value []byte) {
	if s.err == nil {
		s.err = s.file.Put(entry, value)
	}
}

func (s *survey) pairs(keys table.Range) iter.Seq2[string, pair] {
	return func(yield func(string, pair) bool) {
		for p, err := range table.Join(s.then.Rows(s.ctx, keys), s.now.Rows(s.ctx, keys)) {
			s.fail(err)
			if s.err != nil || !yield(p.Key, p) {
				return
			}
		}
	}
}

// covered yields the pairs of the request, and then those of alsoRevived.
func (s *survey) covered(yield func(string, pair) bool) {
	for key, p := range s.pairs(s.Keys) {
		if s.covers(key) && !yield(key, p) {
			return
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
		if p := s.pairAt(key); p.Left != nil && p.Right == nil && !s.covers(key) {
			s.alsoRevived.Insert(key)
			s.noteChange(key, p)
		}
	}
	switch {
	case empty && len(s.MustExist) > 0:
		s.requireExistence()
	case needsHistory:
		s.readHistory(func(key string) bool { return strings.HasPrefix(key, s.Prefix) }, s.noteEvent)
	}
}

func (s *survey) noteChange(key string, p pair) rules.Case {
	encoded, err := json.Marshal(p)
	s.fail(err)
	s.put(entryChanged+key, encoded)
	c := s.caseOf(key, p)
	s.noteOwnersOf(c.Past)
	if c.Resource == stored.CustomResourceDefinitions {
		s.Catalog.AddCustom(c.Name, c.Past)
	}
	return c
}

func (s *survey) pairAt(key string) (p pair) {
	if found, encoded, _ := s.file.Next(entryChanged + key); found == entryChanged+key {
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
	switch {
	case object.Encrypted():
		s.undecryptedKey = object.Key
	case object.Key != "":
		s.decryptedAny = true
	}
	return object
}

func (s *survey) caseOf(key string, p pair) rules.Case {
	c := rules.Case{Location: s.locate(key), Selected: s.covers(key) || s.alsoRevived.Has(key), Forced: s.Force && s.covers(key)}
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
	c.Owner = s.file.Has(entryOwner + uid)
	if last, found := s.latest(entryLast + uid + key); found {
		c.Last = s.open(key, last)
	}
	// An object that was created with the past value is the same object: an earlier restore revived it.
	created, found := s.latest(entryCreated + key)
	c.Recreated = s.gap || found && !bytes.Equal(created, p.Left.Value)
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
