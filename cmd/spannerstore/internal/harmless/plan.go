// Package harmless plans a copy of a cluster whose controllers cannot find the
// original's disks, load balancers and machines.
package harmless

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/google/uuid"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

// Options configure Plan.
type Options struct {
	// Copy is the copy's name. New UIDs are derived from it, so they are the same in each run, and differ between copies.
	Copy       string
	EtcdPrefix string
	// Keyring may be nil.
	Keyring *stored.Keyring
}

// Entry of a report is one change, and the objects of one kind that it was made to.
type Entry struct {
	Kind   string   `json:"kind"`
	Change string   `json:"change"`
	Keys   []string `json:"keys"`
}

// Result is how a harmless copy differs from its original.
type Result struct {
	transfer.Changes
	Report []Entry
}

type planner struct {
	Options
	Result

	newUIDs               map[types.UID]types.UID
	namespacesWithNewUIDs sets.Set[string]
	leftOutUIDs           sets.Set[types.UID]
	dependentsByOwner     map[types.UID][]dependent
}

type dependent struct {
	key, kind string
	uid       types.UID
	owners    []types.UID
}

// Plan reads rows twice: to settle what is left out and what gets a new UID, and then to
// edit the rest. Their keys are as the apiservers name them.
func Plan(ctx context.Context, rows iter.Seq2[table.Row, error], options Options) (Result, error) {
	p := &planner{
		Options:               options,
		Result:                Result{Changes: transfer.Changes{LeftOut: map[string]bool{}, Values: map[string][]byte{}}},
		newUIDs:               map[types.UID]types.UID{},
		namespacesWithNewUIDs: sets.New[string](),
		leftOutUIDs:           sets.New[types.UID](),
		dependentsByOwner:     map[types.UID][]dependent{},
	}
	if err := p.eachRemaining(ctx, rows, p.survey); err != nil {
		return Result{}, err
	}
	if err := p.eachRemaining(ctx, rows, p.change); err != nil {
		return Result{}, err
	}
	return p.Result, nil
}

// eachRemaining visits each object that has not been left out, with the rules that fit it.
func (p *planner) eachRemaining(ctx context.Context, rows iter.Seq2[table.Row, error], visit func(context.Context, object, []rule) error) error {
	for row, err := range rows {
		if err != nil {
			return err
		}
		if p.LeftOut[row.Key] {
			continue
		}
		o, err := p.open(ctx, row)
		if err != nil {
			return err
		}
		fitting, err := rulesFor(o)
		if err != nil {
			return err
		}
		if err := visit(ctx, o, fitting); err != nil {
			return err
		}
	}
	return nil
}

func (p *planner) survey(_ context.Context, o object, fitting []rule) error {
	d := dependent{key: o.key, kind: o.kind, uid: o.Meta().UID, owners: ownersOf(o)}
	for _, r := range fitting {
		if r.leaveOut {
			p.leaveOut(d, r.change)
			return nil
		}
		if r.newUID && d.uid != "" {
			// No part of the old UID stays, since clouds cut a UID short to make a name.
			p.newUIDs[d.uid] = types.UID(uuid.NewSHA1(uuid.Nil, []byte(p.Copy+"/"+string(d.uid))).String())
			p.namespacesWithNewUIDs.Insert(o.Namespace)
		}
	}
	// A Namespace or a definition stays, or the objects that it holds would be stranded.
	if !o.Resource.HoldsObjects() {
		for _, owner := range d.owners {
			p.dependentsByOwner[owner] = append(p.dependentsByOwner[owner], d)
		}
		p.leaveOutIfOwnerless(d)
	}
	return nil
}

func ownersOf(o object) (owners []types.UID) {
	for _, owner := range o.Meta().OwnerReferences {
		owners = append(owners, owner.UID)
	}
	return owners
}

func (p *planner) leaveOut(d dependent, change string) {
	p.LeftOut[d.key] = true
	p.leftOutUIDs.Insert(d.uid)
	delete(p.newUIDs, d.uid)
	p.report(d.kind, change, d.key)
	for _, owned := range p.dependentsByOwner[d.uid] {
		p.leaveOutIfOwnerless(owned)
	}
}

// leaveOutIfOwnerless keeps the copy's garbage collector from deleting an object, which would run its finalizers.
func (p *planner) leaveOutIfOwnerless(d dependent) {
	if len(d.owners) > 0 && !p.LeftOut[d.key] && p.leftOutUIDs.HasAll(d.owners...) {
		p.leaveOut(d, "left out, with its owner")
	}
}

func (p *planner) change(ctx context.Context, o object, fitting []rule) error {
	if o.Sealed() && p.namespacesWithNewUIDs.Has(o.Namespace) {
		// The copy's garbage collector would delete it if it still named the old UID.
		return o.refusal("it is encrypted under a key that was not given, and its owner may be among the objects that get a new UID", giveKeys)
	}
	if !o.Readable() {
		return nil
	}
	if p.leftOutUIDs.HasAny(ownersOf(o)...) {
		fitting = append(fitting, rule{edit: p.disown, change: "no longer owned by what is left out"})
	}
	changed, err := p.withNewUIDs(o)
	if err != nil {
		return o.refusal(err.Error(), useNewerRelease)
	}
	if changed != o.Object && p.newUIDs[o.Meta().UID] == "" {
		p.report(o.kind, "references follow a new UID", o.key)
	}
	for _, r := range fitting {
		before := changed
		if r.edit != nil {
			if changed, err = changed.Edit(r.edit); err != nil {
				return o.refusal(err.Error(), useNewerRelease)
			}
		}
		if changed != before || r.newUID {
			p.report(o.kind, r.change, o.key)
		}
	}
	if changed != o.Object {
		p.Values[o.key], err = p.Keyring.Seal(ctx, o.Resource, o.key, changed)
	}
	return err
}

// withNewUIDs returns the object with the UIDs that it and those it refers to will have.
func (p *planner) withNewUIDs(o object) (*stored.Object, error) {
	replaced := o.WithValue(stored.ReplaceUIDs(o.Value, func(uid types.UID) types.UID { return p.newUIDs[uid] }))
	was, now := o.Meta(), replaced.Meta()
	uid := cmp.Or(p.newUIDs[was.UID], was.UID)
	if now.UID == uid && now.Name == was.Name && now.Namespace == was.Namespace {
		return replaced, nil
	}
	// Its UID is no UUID, or it is named for a UID and its name must go on matching its key.
	return replaced.Edit(func(u *unstructured.Unstructured) {
		u.SetUID(uid)
		u.SetName(was.Name)
		u.SetNamespace(was.Namespace)
	})
}

func (p *planner) disown(u *unstructured.Unstructured) {
	isLeftOut := func(owner metav1.OwnerReference) bool { return p.leftOutUIDs.Has(owner.UID) }
	u.SetOwnerReferences(slices.DeleteFunc(u.GetOwnerReferences(), isLeftOut))
}

func (p *planner) report(kind, change, key string) {
	wanted := Entry{Kind: kind, Change: change}
	i, found := slices.BinarySearchFunc(p.Report, wanted, func(a, b Entry) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Change, b.Change))
	})
	if !found {
		p.Report = slices.Insert(p.Report, i, wanted)
	}
	p.Report[i].Keys = append(p.Report[i].Keys, key)
}
