// Package rules decides what a restore does with each object. It undoes what
// people did, and leaves what the cluster did:
//
//  1. Identity. A live object's UID never changes. An object that was made again is another object.
//  2. Intent. Only what a person or a tool sets is reverted.
//  3. Readable. Only what today's apiserver can read is written.
//  4. Whole. What an object refers to is mended with it, or named.
//
// A rule is a function from the past and the present to an object to write, or
// an objection. The package does no I/O: it asks a Cluster about other objects.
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
	// Unknown means that nothing tells the past, as the next change was made with SQL.
	Unknown bool
	// Selected means that the restore covers the key, and Forced that the user overrides objections.
	Selected, Forced bool
}

// Cluster is the past and the present. Keys and prefixes come without the cluster's prefix.
type Cluster interface {
	Case(at stored.Location) Case
	// Cases yields the keys under a prefix that exist at either time, and Live those that exist now.
	Cases(prefix string) iter.Seq[Case]
	Live(prefix string) iter.Seq2[stored.Location, *stored.Object]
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
	// Command is the restore's command line up to its scope, for advice.
	Command string
}

// Action is what a restore does to a key.
type Action string

// The actions. With None there is nothing to undo, and Leave skips something that there is.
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
	// Write is the object that is revived or reverted to.
	Write *stored.Object
	// Reason says why it is skipped, and Notes what a write leaves for the user to know or do. They are sentences.
	Reason string
	Notes  []string
	// Depth is the length of the longest chain of owners that are written, or deleted, before it.
	Depth int
	// Needs has the objects whose steps this one counts on. If one of those fails, this one must not run.
	Needs []stored.Location
	// NewOwners has the owners that a live object is given, where no step of their own shows that they still exist.
	NewOwners []Identity
	// MakesWay means that a deletion frees an address for another Service.
	MakesWay bool
}

// Identity tells an object from any other that has had its key.
type Identity struct {
	stored.Location
	UID types.UID
}

// Judge applies the rules. It remembers what it has looked up, and is not safe for concurrent use.
type Judge struct {
	Options
	cluster Cluster
	// dropped means that the cluster has lost even kube-system, so that no controller is running.
	dropped bool

	// uids has, by lineage, the UID that references to an object must have.
	uids        map[string]types.UID
	renews      bool
	fates       map[stored.Location]fate
	definitions map[stored.Resource]*definition
	forms       map[form]usage
	releases    map[stored.Release]*releaseHistory
	// oldAddresses has those that the Services which have changed had then.
	oldAddresses sets.Set[string]
	// These are nil until they are needed.
	addresses   map[string]stored.Location
	occupied    map[stored.Location]stored.Location
	claimOwners sets.Set[types.UID]
	adoptions   map[types.UID][]adoption
}

// NewJudge returns a judge of a cluster. It must Meet every case that differs before it decides any.
func NewJudge(cluster Cluster, options Options) *Judge {
	system := cluster.Case(stored.Location{Resource: stored.Namespaces, Name: metav1.NamespaceSystem})
	dropped := system.Past != nil && system.Live == nil
	options.KeepUIDs = options.KeepUIDs || dropped
	return &Judge{
		Options: options, cluster: cluster, dropped: dropped, uids: map[string]types.UID{}, fates: map[stored.Location]fate{},
		definitions: map[stored.Resource]*definition{}, forms: map[form]usage{}, releases: map[stored.Release]*releaseHistory{},
		oldAddresses: sets.New[string](),
	}
}

// Decide returns what to do with a key.
func (j *Judge) Decide(c Case) Verdict {
	switch {
	case !c.Selected, c.Past == nil && c.Live == nil:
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
		switch {
		case d.Action == None:
			return j.stillLost(c)
		case objection != "" && (!c.Forced || d.Write == nil):
			return Verdict{Action: Leave, Reason: objection}
		case objection != "":
			d.note("Overridden: " + objection)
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

func (d *draft) note(sentence string) {
	if sentence != "" {
		d.Notes = append(d.Notes, sentence)
	}
}

// follow makes the step wait for that of an owner, and count on it.
func (d *draft) follow(o owner) {
	d.Depth = max(d.Depth, o.depth+1)
	d.Needs = append(d.Needs, o.at)
}

// command returns the command line that restores one object.
func (j *Judge) command(at stored.Location) string {
	return "`" + j.Command + " " + at.Arguments() + "`"
}
