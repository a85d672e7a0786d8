// Package restore brings objects back to an earlier state, with ordinary
// conditional writes, while apiservers and controllers run. Package rules
// decides what to write. This one reads what the rules ask for, and orders the writes.
package restore

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
)

// The plan's temporary file has these kinds of entry. Each key starts with one of them.
const (
	// entryChanged is followed by a key that differs from the past, and has its pair.
	entryChanged = "changed "
	// entryCreated is followed by a key, and has the value that it was created with.
	entryCreated = "created "
	// entryDeleted is followed by a key outside the scope whose deletion a Choice picks, and has the revision of that.
	entryDeleted = "deleted "
	// entryLast is followed by the kept part of a UID and a key, and has the value before a deletion began.
	entryLast = "last "
	// entryOwner is followed by the kept part of a UID that some object has named as its owner.
	entryOwner = "owner "
	// entryReversal is followed by a key that has a chosen change, and has its reversal.
	entryReversal = "reversal "
	// entrySelected is followed by a key that has a change which a Choice undoes, and has the revision of the last.
	entrySelected = "selected "
	// entryStep is followed by a wave and a key, and has a Write. These entries sort last.
	entryStep = "step "
)

// Step is one conditional write, or an object that is skipped.
type Step struct {
	Action rules.Action `json:"action"`
	Key    string       `json:"key"`
	// NewUID means that the object will not have the UID that it had.
	NewUID bool     `json:"newUID,omitempty"`
	Reason string   `json:"reason,omitempty"`
	Notes  []string `json:"notes,omitempty"`
}

// Write is a step with its values as they are stored. Each is nil where the key is absent.
type Write struct {
	Step
	Before, After []byte
	// Expect is the revision of Before.
	Expect revision.Revision
	TTL    time.Duration
	// Needs and NewOwners are those of the rules.Verdict.
	Needs     []stored.Location `json:",omitempty"`
	NewOwners []rules.Identity  `json:",omitempty"`

	at   stored.Location
	wave wave
}

// Plan is the steps of a restore, in the order of their writes, and then what it skips. Whatever
// grows with the cluster or its history is in a temporary file.
type Plan struct {
	Counts map[rules.Action]int
	// Noted counts the steps that have notes.
	Noted int
	// Missing has the objects and the namespace that were named, and that have not existed at or since that time.
	Missing []stored.Location
	// Unnamed counts the changes that a Choice of managers leaves only because they do not say who made them.
	Unnamed int

	request Request
	// madeAt is the revision of the present that the plan saw.
	madeAt revision.Revision
	file   *spool.Map
}

// NewPlan compares the past with the present, and writes nothing. The caller closes the plan.
func NewPlan(ctx context.Context, past *engine.Inspection, request Request) (*Plan, error) {
	file, err := spool.New()
	if err != nil {
		return nil, err
	}
	p := &Plan{Counts: map[rules.Action]int{}, request: request, madeAt: past.Revision, file: file}
	if err := p.fill(ctx, past); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Plan) fill(ctx context.Context, past *engine.Inspection) (err error) {
	s := &survey{Request: p.request, ctx: ctx, past: past, file: p.file, alsoRevived: sets.New[string]()}
	s.now = past.Current(s.reads)
	switch {
	case s.Choice != nil:
		if err := s.readJournal(); err != nil {
			return err
		}
		if s.Choice.journal == nil {
			defer s.journal.Close()
		}
		s.reverseChoice()
	case s.File != nil:
		s.then = history.StateOf(s.File, s.reads)
	default:
		if s.then, err = past.StateAt(ctx, s.At, s.reads); err != nil {
			return err
		}
		defer s.then.Close()
	}
	if s.findChanges(); s.err != nil {
		return s.err
	}
	p.Missing, p.Unnamed = s.missing, s.unnamed
	judge := rules.NewJudge(s, rules.Options{
		Catalog: s.Catalog, Prune: s.Prune, KeepUIDs: s.KeepUIDs, Decrypts: s.Keyring != nil, OtherCluster: s.OtherCluster, Command: s.Command,
	})
	for key := range s.keysOf(entryChanged) {
		judge.Prepare(s.caseOf(key, s.pairAt(key)))
	}
	for key, rows := range s.covered {
		c := s.caseOf(key, rows)
		verdict := judge.Decide(c)
		// Nobody has asked for the Pods that went with their owner, and Kubernetes makes them again.
		unasked := verdict.Action == rules.Leave && !s.covers(key) && s.Choice != nil && cmp.Or(c.Past, c.Live).MadeByCluster()
		if verdict.Action != rules.None && !unasked && s.err == nil {
			s.fail(p.add(ctx, key, rows, c, verdict))
		}
	}
	if s.Keyring != nil && s.undecryptedKey != "" && !s.decryptedAny {
		s.fail(fmt.Errorf("the encryption configuration decrypts none of the values that were tried, such as one under the key %s; give the file that this cluster's apiservers use", s.undecryptedKey))
	}
	return s.err
}

func (p *Plan) add(ctx context.Context, key string, rows pair, c rules.Case, verdict rules.Verdict) (err error) {
	write := Write{Step: Step{Action: verdict.Action, Reason: verdict.Reason, Notes: verdict.Notes}, Needs: verdict.Needs, NewOwners: verdict.NewOwners}
	if rows.Right != nil && verdict.Action != rules.Leave {
		write.Before, write.Expect = rows.Right.Value, rows.Right.Revision
	}
	if verdict.Write != nil {
		write.NewUID = c.Live == nil && verdict.Write.Meta().UID != c.Past.Meta().UID
		write.TTL = rows.Left.TTL
		if rows.Left.Revision == 0 {
			// A row from the change stream has no revision and no TTL.
			write.TTL = c.Resource.DefaultTTL()
		}
		if write.After, err = p.request.Keyring.Seal(ctx, c.Resource, key, verdict.Write); err != nil {
			return err
		}
	}
	encoded, err := json.Marshal(write)
	if err != nil {
		return err
	}
	p.Counts[write.Action]++
	p.Noted += min(len(write.Notes), 1)
	in := waveOf(c, verdict)
	return p.file.Put(entryStep+string(in[:])+key, encoded)
}

// Each visits the steps in order.
func (p *Plan) Each(visit func(Write) error) error {
	for entry, encoded := range p.file.From(entryStep) {
		var write Write
		if err := json.Unmarshal(encoded, &write); err != nil {
			return err
		}
		// JSON would spoil a key that is not UTF-8.
		place := entry[len(entryStep):]
		write.wave, write.Key = wave([]byte(place)), place[len(wave{}):]
		write.at = p.request.locate(write.Key)
		if err := visit(write); err != nil {
			return err
		}
	}
	return nil
}

// Writes counts the steps that change something.
func (p *Plan) Writes() int {
	return p.Counts[rules.Revive] + p.Counts[rules.Revert] + p.Counts[rules.Delete]
}

// Close frees the plan's temporary file.
func (p *Plan) Close() { p.file.Close() }
