package incident

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// The journal's temporary file has these kinds of entry.
const (
	// byCause is followed by the revision of a cause, that of a change, and its key. It has the Entry.
	byCause = "cause "
	// byKey is followed by a key and a revision. It has the Entry, a line break, and the change.
	byKey = "key "
	// byRestore is followed by the byKey entry's name of a change that a restore made.
	byRestore = "restore "
	// byOwner is followed by a UID that some object has named as its owner.
	byOwner = "owner "
	// byDependent is followed by a UID, a space, and a key whose object was given that owner. It has the UID of an object that a controller made so.
	byDependent = "dependent "
)

// Entry is what is known of one change.
type Entry struct {
	Key      string `json:"-"`
	Revision revision.Revision
	Verb     Verb
	Author   Author
	// Cause is the change of a person or a tool whose undoing undoes this one too. It is zero if there is none.
	Cause Cause `json:",omitzero"`
}

// Direct reports whether a person or a tool made the change itself.
func (e Entry) Direct() bool { return e.Cause.Revision == e.Revision && e.Cause.Key == e.Key }

// ByRestore reports whether a restore made the change.
func (e Entry) ByRestore() bool { return e.Author.Manager == ownName }

// Journal is a cluster's changes since a revision, each with its author and its cause. It is read once, into a
// temporary file, and any number of plans can be made from it. It has a key's changes from the first that has a cause.
type Journal struct {
	*Summary
	// Reconfigured is the last change which shows that the apiservers may have been given other encryption keys.
	Reconfigured revision.Revision
	// Deleted has the resources whose definitions were deleted.
	Deleted stored.Catalog

	reading Reading
	file    *spool.Map
}

// Reading says what a journal is to have.
type Reading struct {
	Opener
	After revision.Revision
	// Namespace, unless it is empty, leaves out the objects of all others.
	Namespace string
	// Selects has the keys that the user asked about. Events, Leases and the like are read only if they are among them.
	Selects func(key string) bool
	// Managers are taken for people, even if they are controllers.
	Managers []string
	Audit    *AuditLog
}

func (r Reading) wants(key string) bool {
	if !strings.HasPrefix(key, r.Prefix) {
		return false
	}
	at := r.Locate(key)
	inReach := r.Namespace == "" || at.Namespace == "" || at.Namespace == r.Namespace
	return r.Selects(key) || kubekeys.IsApiserverIdentity(at.Key()) || inReach && !at.Resource.IsBookkeeping()
}

// ReadJournal reads a cluster's history. The caller closes the journal.
func ReadJournal(ctx context.Context, cluster *engine.Inspection, reading Reading) (*Journal, error) {
	file, err := spool.New()
	if err != nil {
		return nil, err
	}
	j := &Journal{Summary: NewSummary(), Deleted: stored.Catalog{}, reading: reading, file: file}
	j.Selects = func(c Change) bool { return reading.Selects(reading.Prefix + c.Key()) }
	err = cluster.Changes(ctx, reading.After, reading.wants, func(raw history.Change) error { return j.add(raw, reading.Open(ctx, raw)) })
	if err != nil {
		j.Close()
		return nil, err
	}
	return j, nil
}

func (j *Journal) add(raw history.Change, c Change) error {
	if c.ShowsReconfiguration() {
		j.Reconfigured = c.Revision
	}
	c.AddDeletedDefinition(j.Deleted)
	for _, owner := range c.Before.Meta().OwnerReferences {
		if fact := byOwner + string(owner.UID); !j.file.Has(fact) {
			if err := j.file.Put(fact, nil); err != nil {
				return err
			}
		}
	}
	entry := Entry{Key: raw.Key, Revision: c.Revision, Verb: c.Verb(), Author: AuthorOf(c, j.reading.Audit)}
	cause := j.Add(c, entry.Author)
	if len(j.reading.Managers) > 0 && !entry.Author.status && IsOneOf(entry.Author.Manager, j.reading.Managers) {
		cause = causeIn(c, entry.Author, cause.Action)
	}
	if cause.Revision == c.Revision || j.goesWith(cause, c) {
		entry.Cause = cause
		entry.Cause.Key = j.reading.Prefix + cause.Key
	}
	if err := j.noteNewOwners(c, entry); err != nil {
		return err
	}
	return j.put(entry, raw)
}

func (j *Journal) noteNewOwners(c Change, entry Entry) error {
	var made types.UID
	// Whoever made a Namespace or a definition, people fill it.
	if c.Verb() == Created && !entry.Direct() && !c.Resource.ContainsObjects() {
		made = c.After.Meta().UID
	}
	for _, owner := range c.After.Meta().OwnerReferences {
		if slices.ContainsFunc(c.Before.Meta().OwnerReferences, func(old metav1.OwnerReference) bool { return old.UID == owner.UID }) {
			continue
		}
		if err := j.file.Put(byDependent+string(owner.UID)+" "+entry.Key, []byte(made)); err != nil {
			return err
		}
	}
	return nil
}

// Adopted returns the keys of the objects that people or adoptions have put below an owner, or below what controllers made for it.
// Each has the UID of its nearest owner.
func (j *Journal) Adopted(owner types.UID) map[string][]types.UID {
	found, seen := map[string][]types.UID{}, sets.New(owner)
	for pending := []types.UID{owner}; len(pending) > 0; pending = pending[1:] {
		start := byDependent + string(pending[0]) + " "
		for place, value := range j.file.From(start) {
			key, below := strings.CutPrefix(place, start)
			if !below {
				break
			}
			if made := types.UID(value); made == "" {
				found[key] = append(found[key], pending[0])
			} else if !seen.Has(made) {
				seen.Insert(made)
				pending = append(pending, made)
			}
		}
	}
	return found
}

// goesWith reports whether a controller's change must be undone with its cause. Controllers take back the rest by themselves.
func (j *Journal) goesWith(cause Cause, c Change) bool {
	switch {
	case cause.Verb == "":
		return false
	case c.Verb() == Created:
		return cause.Verb == Created && len(c.After.Meta().OwnerReferences) == 0
	case c.Verb() == Deleted:
		return cause.Verb == Deleted || cause.Verb == Changed && j.isScaledAway(cause, c)
	case reflect.DeepEqual(c.Before.Meta().OwnerReferences, c.After.Meta().OwnerReferences):
		return false
	default:
		// The garbage collector has freed a dependent, or a StatefulSet has given a claim to a Pod that is to go.
		return cause.Verb == Deleted || cause.Verb == Changed && setThatGivesUp(c).Name != ""
	}
}

// isScaledAway reports whether a deletion is of a claim that a StatefulSet has given up, or of such a claim's volume.
func (j *Journal) isScaledAway(cause Cause, c Change) bool {
	claim := c.Location
	if c.Resource == stored.Volumes {
		claim = c.Before.Claim()
	}
	bySet := stored.Locate(cause.Key).Resource == stored.StatefulSets
	return bySet && claim.Resource == stored.Claims && j.hasPrefix(changesOf(j.reading.Prefix+claim.Key()))
}

func (j *Journal) put(entry Entry, raw history.Change) error {
	if entry.Cause.Revision == 0 && !j.hasPrefix(changesOf(entry.Key)) {
		return nil
	}
	encoded, _ := json.Marshal(entry) // It has only numbers and text.
	if entry.Cause.Revision != 0 {
		if err := j.file.Put(byCause+sortable(entry.Cause.Revision)+sortable(entry.Revision)+entry.Key, encoded); err != nil {
			return err
		}
	}
	place := changesOf(entry.Key) + sortable(entry.Revision)
	if entry.ByRestore() && entry.Verb == Changed {
		if err := j.file.Put(byRestore+place, table.EncodeNumber(int64(entry.Revision))); err != nil {
			return err
		}
	}
	return j.file.Put(place, append(append(encoded, '\n'), raw.Encode()...))
}

func sortable(rev revision.Revision) string { return fmt.Sprintf("%019d", rev) }

func changesOf(key string) string { return fmt.Sprintf("%s%d %s", byKey, len(key), key) }

func (j *Journal) hasPrefix(prefix string) bool {
	found, _, _ := j.file.Next(prefix)
	return strings.HasPrefix(found, prefix)
}

// IsOwner reports whether an object that has changed had an owner whose UID starts with some text.
func (j *Journal) IsOwner(uidStart string) bool { return j.hasPrefix(byOwner + uidStart) }

// CausedBetween yields the changes whose cause is above one revision, and not above another.
func (j *Journal) CausedBetween(after, until revision.Revision) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		for place, encoded := range j.file.From(byCause + sortable(after+1)) {
			if !strings.HasPrefix(place, byCause) {
				return
			}
			entry := decodeEntry(place[len(byCause)+2*len(sortable(0)):], encoded)
			if entry.Cause.Revision > until || !yield(entry) {
				return
			}
		}
	}
}

// Of yields a key's changes in order, from a revision on.
func (j *Journal) Of(key string, from revision.Revision) iter.Seq2[Entry, history.Change] {
	return func(yield func(Entry, history.Change) bool) {
		for place, value := range j.file.From(changesOf(key) + sortable(from)) {
			if !strings.HasPrefix(place, changesOf(key)) {
				return
			}
			encoded, change, _ := bytes.Cut(value, []byte("\n"))
			if !yield(decodeEntry(key, encoded), history.DecodeChange(key, change)) {
				return
			}
		}
	}
}

// Skipping is like Of. But where skip holds for a change that no restore made, it goes on at the next that one did make.
func (j *Journal) Skipping(key string, from revision.Revision, skip func(Entry) bool) iter.Seq2[Entry, history.Change] {
	return func(yield func(Entry, history.Change) bool) {
		for next, more := from, true; more; {
			more = false
			for entry, change := range j.Of(key, next) {
				if !entry.ByRestore() && skip(entry) {
					next, more = j.nextRestore(key, entry.Revision)
					break
				}
				if !yield(entry, change) {
					return
				}
			}
		}
	}
}

func (j *Journal) nextRestore(key string, from revision.Revision) (revision.Revision, bool) {
	place, value, _ := j.file.Next(byRestore + changesOf(key) + sortable(from))
	if !strings.HasPrefix(place, byRestore+changesOf(key)) {
		return 0, false
	}
	return revision.Revision(table.DecodeNumber(value)), true
}

func decodeEntry(key string, encoded []byte) Entry {
	entry := Entry{Key: key}
	_ = json.Unmarshal(encoded, &entry) // This process has just encoded it.
	if entry.Cause.Revision == entry.Revision {
		// JSON would spoil a key that is not UTF-8.
		entry.Cause.Key = key
	}
	return entry
}

// Close frees the temporary file.
func (j *Journal) Close() { j.file.Close() }
