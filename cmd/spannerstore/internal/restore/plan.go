// Package restore brings objects back to an earlier state, with ordinary
// conditional writes, while apiservers and controllers run.
package restore

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/past"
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
	// Named means that the user named the resource, which may then be one of those in liveState.
	Named bool
	// Prune deletes what did not exist then.
	Prune bool
	// KeepUIDs writes the old bytes, for a garbage collector that will start afresh.
	KeepUIDs bool
}

// liveState is the resources whose old state would mislead a running cluster.
// Each has kube-apiserver's default TTL, as the change stream's rows come without.
var liveState = map[string]time.Duration{
	"events": time.Hour, "leases": 0, "leasecandidates": 0, "masterleases": 15 * time.Second, "peerserverleases": 15 * time.Second,
	"ranges": 0, "ipaddresses": 0,
}

func (r *Request) locate(key string) stored.Location { return stored.Locate(key[len(r.Prefix):]) }

func (r *Request) covers(key string) bool {
	if !r.Keys.Contains(key) || !r.Selects(key) {
		return false
	}
	_, live := liveState[r.locate(key).Resource.Name]
	return r.Named || !live
}

// Action is what a step does to its key.
type Action string

// The actions.
const (
	Revive Action = "revive"
	Revert Action = "revert"
	Delete Action = "delete"
)

// Step is one conditional write.
type Step struct {
	Action Action `json:"action"`
	Key    string `json:"key"`
	// NewUID means that the object will not have the UID that it had.
	NewUID bool `json:"newUID,omitempty"`
}

// plannedWrite is a step in the spool, which has its key. Value still has the old UIDs.
type plannedWrite struct {
	Action Action
	NewUID bool
	Expect revision.Revision
	Value  []byte
	TTL    time.Duration
	// Replaces is the size of the present value.
	Replaces int
}

// Finding counts the objects of which something is true, and names the first.
type Finding struct {
	Count int
	First string
}

func (f *Finding) add(key string) {
	if f.Count++; f.Count == 1 {
		f.First = key
	}
}

// Plan is the steps of a restore, in the order of their writes. They wait in a temporary file.
type Plan struct {
	Counts map[Action]int
	// Newer objects stay, for want of Prune. Unknown ones were next changed with SQL.
	Newer, Unknown Finding
	// Replaced pods have another UID or node now, and stay too.
	Replaced Finding
	// Emptying namespaces and definitions are being deleted now, and a controller is deleting their objects.
	Emptying Finding
	// Terminating objects were being deleted at the time, Ownerless ones come back
	// without their owner, and Opaque ones cannot be read.
	Terminating, Ownerless, Opaque Finding

	request Request
	owners  *owners
	writes  *spool.Map
}

// NewPlan compares the past with the present, and writes nothing. The caller closes the plan.
func NewPlan(ctx context.Context, history *past.History, request Request) (*Plan, error) {
	if history.Heads.Importing(request.Prefix) {
		return nil, errors.New("an import into " + request.Prefix + " is unfinished; finish or abort it first")
	}
	differences, err := newComparison(ctx, history, request)
	if err != nil {
		return nil, err
	}
	defer differences.close()
	p := &Plan{Counts: map[Action]int{}, request: request}
	if p.owners, err = findOwners(ctx, history, differences); err != nil {
		return nil, err
	}
	if p.writes, err = spool.New(); err != nil {
		return nil, err
	}
	if err := differences.each(ctx, p.add); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Plan) add(key string, then, now *past.Row) error {
	location := p.request.locate(key)
	switch {
	case then == nil && !p.request.Prune:
		p.Newer.add(key)
		return nil
	case then == nil:
		return p.put(deletionWave(location, now.Value), key, plannedWrite{Action: Delete, Expect: now.Revision, Replaces: len(now.Value)})
	case then.Unknown:
		p.Unknown.add(key)
		return nil
	case now != nil && bytes.Equal(p.owners.rewrite(then.Value), now.Value):
		return nil
	case now != nil && location.Resource == stored.Pods && !isSamePod(then.Value, now.Value):
		p.Replaced.add(key)
		return nil
	case now != nil && holdsObjects(location.Resource) && readable(now.Value).DeletionTimestamp != nil:
		p.Emptying.add(key)
	}
	write := plannedWrite{Action: Revive, Value: then.Value, TTL: then.TTL}
	if then.Revision == 0 {
		write.TTL = liveState[location.Resource.Name]
	}
	if now != nil {
		write.Action, write.Expect, write.Replaces = Revert, now.Revision, len(now.Value)
	}
	metadata, err := stored.MetadataOf(then.Value)
	if err != nil {
		if now == nil {
			p.Opaque.add(key)
		}
		return p.put(opaqueWave, key, write)
	}
	if metadata.DeletionTimestamp != nil {
		p.Terminating.add(key)
	}
	if len(metadata.OwnerReferences) > 0 && !slices.ContainsFunc(metadata.OwnerReferences, p.owners.willExist) {
		p.Ownerless.add(key)
	}
	write.NewUID = p.owners.replacement(metadata.UID) != ""
	return p.put(p.owners.waveOf(location, write.Action, metadata), key, write)
}

// isSamePod reports whether an update can turn one value into the other: kube-scheduler exits if a pod moves.
func isSamePod(then, now []byte) bool {
	var placements [2]string
	for i, value := range [][]byte{then, now} {
		pod, err := stored.Decode(value)
		if err != nil {
			return true
		}
		node, _, _ := unstructured.NestedString(pod.Object, "spec", "nodeName") // A pod may have none yet.
		placements[i] = string(pod.GetUID()) + " on " + node
	}
	return placements[0] == placements[1]
}

func (p *Plan) put(in wave, key string, write plannedWrite) error {
	encoded, err := json.Marshal(write)
	if err != nil {
		return err
	}
	p.Counts[write.Action]++
	return p.writes.Put(string(in[:])+key, encoded)
}

func (p *Plan) eachWrite(visit func(in wave, key string, write plannedWrite) error) error {
	for place, encoded := range p.writes.All() {
		var write plannedWrite
		if err := json.Unmarshal(encoded, &write); err != nil {
			return err
		}
		if err := visit(wave([]byte(place)), place[len(wave{}):], write); err != nil {
			return err
		}
	}
	return nil
}

// Each visits the steps in order.
func (p *Plan) Each(visit func(Step) error) error {
	return p.eachWrite(func(_ wave, key string, write plannedWrite) error {
		return visit(Step{write.Action, key, write.NewUID})
	})
}

// Close frees the plan's temporary file.
func (p *Plan) Close() { p.writes.Close() }
