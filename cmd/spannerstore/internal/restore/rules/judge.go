// Package rules decides what a restore does with each object. It undoes what
// people did, and leaves what the cluster did:
//
//  1. Identity. A live object's UID never changes. An object that was made again is another object.
//  2. Intent. Only what a person or a tool sets is reverted.
//  3. Readable. Only what today's apiserver can read is written.
//  4. Whole. What an object refers to is restored with it, or named in the plan.
//
// "Then" and "the past" mean the time that the user asked for or, if only some changes are undone, the present
// without them, which a Reversal works out. A rule changes the object to write, or
// returns a sentence that objects to the write. The package does no I/O: it asks a Cluster about other objects.
package rules

import (
	"iter"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// Case is what is known of one key.
type Case struct {
	stored.Location
	// Past and Live are nil where the key is absent.
	Past, Live *stored.Object
	// Last is the past object just before its deletion began, if history has that.
	Last *stored.Object
	// Recreated means that another object has, or may have, been created at the key since.
	Recreated bool
	// Owner means that another object has named the past one as its owner.
	Owner bool
	// NewerOwners has owners that the object would not have without the chosen changes, though Past names them. Only Differing sets it.
	NewerOwners []types.UID
	// Unknown means that the past value is not known, as the next change was made with SQL.
	Unknown bool
	// Selected means that the restore covers the key, and Forced that the user overrides objections.
	Selected, Forced bool
	Undo
}

// Cluster is the past and the present. Keys and prefixes come without the cluster's prefix.
type Cluster interface {
	Case(at stored.Location) Case
	// Cases yields the keys under a prefix that exist at either time, and Live those that exist now.
	Cases(prefix string) iter.Seq[Case]
	Live(prefix string) iter.Seq2[stored.Location, *stored.Object]
	// Differing yields every key whose object is newer or has been given a newer owner, and perhaps others.
	Differing() iter.Seq[Case]
	// CurrentKey names the key that the encryption configuration would write a resource under.
	CurrentKey(resource stored.Resource) string
	// Reconfigured reports whether the apiservers may have been given other encryption keys since.
	Reconfigured() bool
}

// Options are the user's choices.
type Options struct {
	Catalog stored.Catalog
	// Decrypts means that an encryption configuration was given.
	Prune, KeepUIDs, Decrypts bool
	// OtherCluster means that the past is another cluster's.
	OtherCluster bool
	// Command is the restore's command line up to its scope, for advice.
	Command string
}

// Action is what a restore does to a key.
type Action string

// The actions. None means that there is nothing to undo. Leave means that there is, but it is skipped.
const (
	None   Action = ""
	Revive Action = "revive"
	Revert Action = "revert"
	Delete Action = "delete"
	Leave  Action = "skip"
)

// Verdict is the outcome of the rules for one key.
type Verdict struct {
	Action Action
	// Write is the object to store. It is nil for a deletion.
	Write *stored.Object
	// Reason says why it is skipped, and Notes what a write leaves for the user to know or do. They are sentences.
	Reason string
	Notes  []string
	// Depth is the length of the longest chain of owners that are written, or deleted, before it.
	Depth int
	// Needs has the objects whose steps this one depends on. If one of those fails, this one must not run.
	Needs []stored.Location
	// NewOwners has the owners that a live object is given, and that have no step. They must still exist when this one runs.
	NewOwners []Identity
	// MakesWay means that a deletion frees an address for another Service.
	MakesWay bool
}

// Identity distinguishes an object from any other that has had its key.
type Identity struct {
	stored.Location
	UID types.UID
}

// Judge applies the rules. It remembers what it has looked up, and is not safe for concurrent use.
type Judge struct {
	Options
	cluster Cluster
	// wiped means that the cluster has lost even kube-system, so that no controller is running.
	wiped bool

	// uids has the UID that references to an object must have, by its KeptPart.
	uids map[string]types.UID
	// renews means that some object gets a new UID.
	renews bool
	// oldAddresses has the addresses of the Services that have changed, as they were then.
	oldAddresses sets.Set[string]

	results     map[stored.Location]result
	definitions map[stored.Resource]*definition
	forms       map[form]usage
	releases    map[stored.Release]*releaseHistory
	// occupied has an object that stays in each Namespace or definition that was searched. The zero Location stands for them all.
	occupied map[stored.Location]stored.Location
	searched sets.Set[stored.Location]
	// claimOwners has those of the bound claims in a namespace, or under "" in all.
	claimOwners map[string]sets.Set[types.UID]
	// Each of these takes a scan, and is nil until it is needed.
	addresses map[string]stored.Location
	adoptions map[types.UID][]adoption
	webhooks  []webhook
}

// NewJudge returns a judge of a cluster. Call Prepare with every case that has changed, and only then Decide.
func NewJudge(cluster Cluster, options Options) *Judge {
	system := cluster.Case(stored.Location{Resource: stored.Namespaces, Name: metav1.NamespaceSystem})
	wiped := system.Past != nil && system.Live == nil
	options.KeepUIDs = options.KeepUIDs || wiped
	return &Judge{
		Options: options, cluster: cluster, wiped: wiped, uids: map[string]types.UID{}, results: map[stored.Location]result{},
		definitions: map[stored.Resource]*definition{}, forms: map[form]usage{}, releases: map[stored.Release]*releaseHistory{},
		oldAddresses: sets.New[string](), claimOwners: map[string]sets.Set[types.UID]{},
		occupied: map[stored.Location]stored.Location{}, searched: sets.New[stored.Location](),
	}
}

// Decide returns what to do with a key.
func (j *Judge) Decide(c Case) Verdict {
	if !c.Selected {
		return Verdict{}
	}
	verdict := j.decide(c)
	switch {
	case verdict.Action == Leave:
	case c.Objection != "" && (!c.Forced || verdict.Action == None):
		return Verdict{Action: Leave, Reason: c.Objection}
	case c.Objection != "":
		verdict.Notes = append(verdict.Notes, "Overridden: "+c.Objection)
	case c.Left != "" && verdict.Action == None:
		return Verdict{Action: Leave, Reason: c.Left}
	case c.Left != "":
		verdict.Notes = append(verdict.Notes, c.Left)
	}
	return verdict
}

func (j *Judge) decide(c Case) Verdict {
	switch {
	case c.Past == nil && c.Live == nil:
		return Verdict{}
	case c.Unknown:
		return Verdict{Action: Leave, Reason: "It was changed with SQL, which can be undone only within version retention."}
	case c.Past == nil:
		return j.decideNewer(c)
	case j.untouched(c):
		return j.stillLost(c)
	}
	d := &draft{Case: c, Verdict: Verdict{Action: Revert, Write: c.Past}}
	if c.Live == nil {
		d.Action = Revive
	}
	for _, rule := range []func(*draft) string{identity, j.intent, j.readable, j.whole} {
		objection := rule(d)
		if d.Action == None {
			return j.stillLost(c)
		}
		if !d.overrides(objection) {
			return Verdict{Action: Leave, Reason: objection}
		}
	}
	return d.Verdict
}

// draft is a verdict on its way through the rules. A rule that objects still leaves
// in Write what to write if it is overridden, or nil if nothing can be.
type draft struct {
	Case
	Verdict
}

func (d *draft) note(sentence string) { d.Notes = append(d.Notes, sentence) }

// overrides reports whether the step goes ahead in spite of an objection, which may be empty.
func (d *draft) overrides(objection string) bool {
	if objection == "" {
		return true
	}
	d.note("Overridden: " + objection)
	return d.Forced && (d.Write != nil || d.Action == Delete)
}

// follow makes the step wait for an owner's step, and depend on it.
func (d *draft) follow(o owner) {
	d.Depth = max(d.Depth, o.depth+1)
	d.Needs = append(d.Needs, o.at)
}

// command returns the command line that restores one object.
func (j *Judge) command(at stored.Location) string {
	return "`" + j.Command + " " + at.Arguments() + "`"
}
