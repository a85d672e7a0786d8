// Package harmless plans a copy of a cluster whose controllers cannot find the
// original's disks, load balancers and machines.
package harmless

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/google/uuid"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

const (
	giveKeys        = "give the apiservers' --encryption-provider-config"
	useNewerRelease = "use a release of spannerstore that knows the cluster's version of Kubernetes"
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

// dependent is what the plan remembers of an object, in case all its owners are left out.
type dependent struct {
	key, kind string
	uid       types.UID
	owners    []types.UID
}

// Plan reads rows twice: to choose what is left out and what gets a new UID, and then to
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
	for _, pass := range []func(context.Context, object) error{p.choose, p.change} {
		for row, err := range rows {
			if err == nil && !p.LeftOut[row.Key] {
				err = p.visit(ctx, row, pass)
			}
			if err != nil {
				return Result{}, err
			}
		}
	}
	return p.Result, nil
}

// mayStayEncrypted has the kinds of the resources whose values no rule looks into.
var mayStayEncrypted = map[stored.Resource]string{stored.Secrets: "Secret", stored.ConfigMaps: "ConfigMap"}

// visit refuses a value that an apiserver could read and the rules cannot.
func (p *planner) visit(ctx context.Context, row table.Row, pass func(context.Context, object) error) error {
	o := object{key: row.Key, Location: stored.Locate(strings.TrimPrefix(row.Key, p.EtcdPrefix+"/"))}
	o.Object = p.Keyring.Open(ctx, o.Resource, row.Key, row.Value)
	o.kind = o.Meta().GroupVersionKind().GroupKind().String()
	switch {
	case stored.EncodingOf(o.Value) == stored.Compressed:
		return o.refusal("this build cannot decompress it", useNewerRelease)
	case o.is(decodedKinds...) && o.Fields() == nil:
		return o.refusal("this build cannot decode it", useNewerRelease)
	case o.Encrypted():
		if o.kind = mayStayEncrypted[o.Resource]; o.kind == "" {
			return o.refusal("it is encrypted under a key that was not given", giveKeys)
		}
	}
	return pass(ctx, o)
}

func (o object) refusal(cause, advice string) error {
	return fmt.Errorf("cannot put %s in a harmless copy, as %s, so nothing was written; %s", stored.ShellWord(o.key), cause, advice)
}

func (p *planner) choose(_ context.Context, o object) error {
	d := dependent{key: o.key, kind: o.kind, uid: o.Meta().UID, owners: ownersOf(o)}
	if words := whyLeftOut(o); words != "" {
		p.leaveOut(d, words)
		return nil
	}
	if d.uid != "" && slices.ContainsFunc(changesTo(o), func(c change) bool { return c.newUID }) {
		// No part of the old UID stays, since clouds cut a UID short to make a name.
		p.newUIDs[d.uid] = types.UID(uuid.NewSHA1(uuid.Nil, []byte(p.Copy+"/"+string(d.uid))).String())
		p.namespacesWithNewUIDs.Insert(o.Namespace)
	}
	// A Namespace or a definition stays even if its owners do not, as its objects need it.
	if !o.Resource.ContainsObjects() {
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

func (p *planner) leaveOut(d dependent, words string) {
	p.LeftOut[d.key] = true
	p.leftOutUIDs.Insert(d.uid)
	delete(p.newUIDs, d.uid)
	p.report(d.kind, words, d.key)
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

func (p *planner) change(ctx context.Context, o object) error {
	if o.Encrypted() && p.namespacesWithNewUIDs.Has(o.Namespace) {
		// The copy's garbage collector would delete it if it still named the old UID.
		return o.refusal("it is encrypted under a key that was not given, and its owner may be among the objects that get a new UID", giveKeys)
	}
	if !o.Readable() {
		return nil
	}
	changed, err := p.withNewUIDs(o)
	if err != nil {
		return o.refusal(err.Error(), useNewerRelease)
	}
	if changed != o.Object && p.newUIDs[o.Meta().UID] == "" {
		p.report(o.kind, "references follow a new UID", o.key)
	}
	changes := changesTo(o)
	if p.leftOutUIDs.HasAny(ownersOf(o)...) {
		changes = append(changes, change{edit: p.disown, words: "no longer owned by what is left out"})
	}
	for _, c := range changes {
		before := changed
		if c.edit != nil {
			if changed, err = changed.Edit(c.edit); err != nil {
				return o.refusal(err.Error(), useNewerRelease)
			}
		}
		if changed != before || c.newUID {
			p.report(o.kind, c.words, o.key)
		}
	}
	if changed != o.Object {
		p.Values[o.key], err = p.Keyring.Seal(ctx, o.Resource, o.key, changed)
	}
	return err
}

// withNewUIDs also replaces an object's own UID where that is no UUID.
func (p *planner) withNewUIDs(o object) (*stored.Object, error) {
	replaced, err := o.WithUIDs(func(uid types.UID) types.UID { return p.newUIDs[uid] })
	if uid := p.newUIDs[replaced.Meta().UID]; uid != "" {
		return replaced.With(string(uid), "metadata", "uid")
	}
	return replaced, err
}

func (p *planner) disown(u *unstructured.Unstructured) {
	isLeftOut := func(owner metav1.OwnerReference) bool { return p.leftOutUIDs.Has(owner.UID) }
	u.SetOwnerReferences(slices.DeleteFunc(u.GetOwnerReferences(), isLeftOut))
}

func (p *planner) report(kind, words, key string) {
	wanted := Entry{Kind: kind, Change: words}
	i, found := slices.BinarySearchFunc(p.Report, wanted, func(a, b Entry) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Change, b.Change))
	})
	if !found {
		p.Report = slices.Insert(p.Report, i, wanted)
	}
	p.Report[i].Keys = append(p.Report[i].Keys, key)
}
