// Package restore brings objects back to an earlier state, with ordinary
// conditional writes, while apiservers and controllers run. Package rules
// decides what to write. This one reads what the rules ask for, and orders the writes.
package restore

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spool"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Request says what to restore.
type Request struct {
	// Prefix is the cluster's, and Catalog has its resources.
	Prefix  string
	Catalog stored.Catalog
	At      revision.Revision
	// Selects picks among Keys. It is called concurrently.
	Keys    table.Range
	Selects func(key string) bool
	// Named means that the user named the resource, which may then be the cluster's bookkeeping.
	Named bool
	// MustExist has where the namespace or the object that the user named may be.
	MustExist []string

	// Prune deletes what did not exist then.
	Prune bool
	// KeepUIDs gives owners their old UIDs, for a garbage collector that will start afresh.
	KeepUIDs bool
	// Force overrides the rules' objections.
	Force bool
	// Keyring is nil without an encryption configuration.
	Keyring *stored.Keyring
	// Command is the restore's command line up to its scope, for advice.
	Command string
	// LookAgain returns the cluster as it is at the time of the call, for what may have changed since the plan.
	LookAgain func(context.Context) (*history.Past, error)
}

func (r *Request) locate(key string) stored.Location { return stored.Locate(key[len(r.Prefix):]) }

func (r *Request) open(ctx context.Context, key string, value []byte) *stored.Object {
	return r.Keyring.Open(ctx, r.locate(key).Resource, key, value)
}

func (r *Request) covers(key string) bool {
	return r.Keys.Contains(key) && r.Selects(key) && (r.Named || !r.locate(key).Resource.IsBookkeeping())
}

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
}

// Plan is the steps of a restore, in the order of their writes, and then what it skips. They wait in a temporary file.
type Plan struct {
	Counts map[rules.Action]int
	// Noted counts the steps that have notes.
	Noted int

	request Request
	// madeAt is the revision of the present that the plan saw.
	madeAt revision.Revision
	writes *spool.Map
}

// NewPlan compares the past with the present, and writes nothing. The caller closes the plan.
func NewPlan(ctx context.Context, past *history.Past, request Request) (*Plan, error) {
	s, err := newSurvey(ctx, past, request)
	if err != nil {
		return nil, err
	}
	defer s.close()
	p := &Plan{Counts: map[rules.Action]int{}, request: request, madeAt: past.Heads.Revision}
	if p.writes, err = spool.New(); err != nil {
		return nil, err
	}
	judge := rules.NewJudge(s, rules.Options{
		Catalog: request.Catalog, Prune: request.Prune, KeepUIDs: request.KeepUIDs, Decrypts: request.Keyring != nil, Command: request.Command,
	})
	for key := range s.changed.All() {
		judge.Meet(s.caseOf(key, s.pairAt(key)))
		if s.err != nil {
			break
		}
	}
	for key, rows := range s.covered {
		c := s.caseOf(key, rows)
		if verdict := judge.Decide(c); verdict.Action != rules.None && s.err == nil {
			s.fail(p.add(ctx, key, rows, c, verdict))
		}
	}
	if request.Keyring != nil && s.sealed != nil && !s.opened {
		s.fail(fmt.Errorf("the encryption configuration decrypts none of the values that were tried, such as one under the key %s; give the file that this cluster's apiservers use", s.sealed.Key))
	}
	if s.err != nil {
		p.Close()
		return nil, s.err
	}
	return p, nil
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
			// The change stream's rows come without.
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
	return p.writes.Put(string(in[:])+key, encoded)
}

func (p *Plan) eachInWave(visit func(wave, Write) error) error {
	for place, encoded := range p.writes.All() {
		var write Write
		if err := json.Unmarshal(encoded, &write); err != nil {
			return err
		}
		write.Key = place[len(wave{}):]
		if err := visit(wave([]byte(place)), write); err != nil {
			return err
		}
	}
	return nil
}

// Each visits the steps in order.
func (p *Plan) Each(visit func(Write) error) error {
	return p.eachInWave(func(_ wave, write Write) error { return visit(write) })
}

// Writes counts the steps that change something.
func (p *Plan) Writes() int {
	return p.Counts[rules.Revive] + p.Counts[rules.Revert] + p.Counts[rules.Delete]
}

// Close frees the plan's temporary file.
func (p *Plan) Close() { p.writes.Close() }
