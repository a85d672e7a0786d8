package engine

import (
	"cmp"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// An event is something that can change a record.
//
//	vacant ── a client's write, tenant add ──▶ serving ──▶ dropping ──▶ dropped
//	vacant, serving, dropped ──▶ importing ──▶ serving; an abort leaves it as open or closed as it was
//	dropping, dropped ──▶ restoring ──▶ serving, in the same life
//	dropped, damaged ── open, tenant add ──▶ a new life
//
// Invariants:
//   - Only addTenant and setTenant widen Access, and no event of a client or a manager changes Settings.
//   - Only a manager's events change Grant, except that addTenant and a file can bring a tenant that was not there.
//   - No client opens a prefix that a command has closed.
//   - A cutover's alarm goes either to Moved or to GivenUp, and never to both.
type event interface {
	// follow returns the record that follows r, which is in a state that the event can meet.
	follow(r Record) (Record, error)
	// meets reports whether the event can happen in a state.
	meets(State) bool
}

// next returns the record after an event, or a refusal that names the way on. It is
// the only code that works out a record's next value, and it does no I/O.
func next(r Record, e event) (Record, error) {
	if !e.meets(r.State) {
		return r, cmp.Or(r.Closed(), fmt.Errorf("%s is %s, with no unfinished work", r.Prefix, r.State))
	}
	return e.follow(r)
}

// atRest is for the events that wait for unfinished work to end.
type atRest struct{}

func (atRest) meets(s State) bool { return s == Vacant || s == Serving || s == Dropped }

// repairing is for the events that can also replace a damaged record.
type repairing struct{}

func (repairing) meets(s State) bool { return atRest{}.meets(s) || s == Damaged }

// atWork is for the events of a command that has claimed the prefix.
type atWork struct{}

func (atWork) meets(s State) bool { return s == Importing || s == Dropping || s == Restoring }

// mostGivenUp keeps the record small.
const mostGivenUp = 16

// newLife keeps only who the prefix belongs to, what has been decided about them, and the alarms that may be left to lift.
func (r Record) newLife(state State) Record {
	return Record{Prefix: r.Prefix, State: state, Began: thisWrite, Tenant: r.Tenant, Settings: r.Settings, Grant: r.Grant, GivenUp: r.GivenUp, written: r.written}
}

// opened is a new life with no keys. A tenant stays one, and any other prefix waits for a client.
func (r Record) opened() Record {
	if r.Tenant {
		return r.newLife(Serving)
	}
	return r.newLife(Vacant)
}

// closedForGood is dropped, with nothing to bring back.
func (r Record) closedForGood() Record {
	r = r.newLife(Dropped)
	r.DroppedAt = thisWrite
	return r
}

// asTenant leaves a closed prefix closed.
func (r Record) asTenant() Record {
	r.Tenant = true
	if r.State == Vacant {
		r.State = Serving
	}
	return r
}

// reopenedByManager lets a manager use again only a name that it has emptied and removed itself.
func (r Record) reopenedByManager() (Record, error) {
	if r.State == Dropped && r.Grant == Removed && r.DroppedAt == 0 {
		return r.opened(), nil
	}
	return r, r.Closed()
}

// takingSaved gives a tenant what a file says of it. What was chosen here stays, and access only narrows.
func (r Record) takingSaved(saved *Saved) Record {
	if saved == nil || !saved.Tenant {
		return r
	}
	if !r.Tenant {
		r.OwnKeys, r.Grant = saved.OwnKeys, saved.Grant
	}
	if r.Access.allowsReads() && saved.Access != Full {
		r.Access = saved.Access
	}
	r.Quota.Bytes = cmp.Or(r.Quota.Bytes, saved.Quota.Bytes)
	r.Quota.WritesPerSecond = cmp.Or(r.Quota.WritesPerSecond, saved.Quota.WritesPerSecond)
	return r.asTenant()
}

// clientWrite is a client's first write to its cluster, or an administrator's to one that is dropped.
type clientWrite struct {
	atRest
	tenant, administers bool
}

func (e clientWrite) follow(r Record) (Record, error) {
	switch {
	case r.State == Dropped && e.administers:
		return r.reopenedByManager()
	case r.State == Dropped:
		return r, r.Closed()
	}
	// A client comes this far only once the cluster that was awaited has come.
	r.AwaitedAt = 0
	if e.tenant {
		return r.asTenant(), nil
	}
	r.State = Serving
	return r, nil
}

// open is the operator's command.
type open struct{ repairing }

func (open) follow(r Record) (Record, error) {
	if r.Closed() == nil && r.AwaitedAt == 0 {
		return r, nil
	}
	return r.opened(), nil
}

// await is the start of a replica that passes the calls for an empty prefix on to an etcd.
type await struct{}

func (await) meets(s State) bool { return s == Vacant || s == Serving }

func (await) follow(r Record) (Record, error) {
	r.AwaitedAt = thisWrite
	return r, nil
}

// addTenant is the operator's command.
type addTenant struct {
	repairing
	settings Settings
}

func (e addTenant) follow(r Record) (Record, error) {
	switch {
	case r.Closed() != nil:
		r = r.newLife(Serving)
		r.Grant = Granted
	case r.Settings != Settings{} && r.Settings != e.settings:
		return r, fmt.Errorf("the tenant %s exists already, with other settings; change them with `spannerstore tenant set`", r.TenantName())
	case r.Grant == Removed:
		r.Grant = Granted
	}
	r.Settings = e.settings
	return r.asTenant(), nil
}

// setTenant is the operator's command.
type setTenant struct {
	atRest
	access Access
	quota  usage.Quota
}

func (e setTenant) follow(r Record) (Record, error) {
	r.Access, r.Quota = e.access, e.quota
	return r.asTenant(), nil
}

// setGrant is each of a manager's calls. empty means that a tenant which is removed has no keys, so its life ends.
type setGrant struct {
	atRest
	grant Grant
	empty bool
}

func (e setGrant) follow(r Record) (Record, error) {
	r, err := r.reopenedByManager()
	if err != nil {
		return r, err
	}
	r = r.asTenant()
	r.Grant = e.grant
	if e.grant == Removed && e.empty {
		r.State = Dropped
	}
	return r, nil
}

// begin is a command's claim, which may take over from another. saved is nil unless an import's file describes the prefix.
type begin struct {
	work  State
	owner string
	notes Notes
	saved *Saved
}

func (e begin) meets(s State) bool {
	switch e.work {
	case Importing:
		return atRest{}.meets(s) || s == Importing
	case Dropping:
		return atRest{}.meets(s) || s == Dropping || s == Restoring
	default:
		return e.work == Restoring && (s == Dropped || s == Dropping || s == Restoring)
	}
}

func (e begin) follow(r Record) (Record, error) {
	switch {
	case e.work == Restoring && !r.Undoable():
		return r, r.Closed()
	case e.work == Dropping && r.Closed() == nil:
		r.DroppedAt = thisWrite
	case e.work == Importing && r.State == Dropped:
		// An abort then knows to close the prefix again.
		r.DroppedAt = thisWrite
	}
	if r.Alarm != 0 {
		r.GivenUp = append([]uint64{r.Alarm}, r.GivenUp[:min(len(r.GivenUp), mostGivenUp-1)]...)
	}
	r = r.takingSaved(e.saved)
	r.State, r.Owner, r.Notes = e.work, e.owner, e.notes
	return r, nil
}

// saveNotes is how far an import has come.
type saveNotes struct {
	atWork
	notes Notes
}

func (e saveNotes) follow(r Record) (Record, error) {
	r.Notes = e.notes
	return r, nil
}

// finish is the end of work that is whole. oneCluster is false for an import of a part of a cluster, or of several.
// moved is zero unless a cutover ends an import.
type finish struct {
	atWork
	oneCluster bool
	moved      Moved
}

func (e finish) follow(r Record) (Record, error) {
	r.Owner, r.Notes = "", Notes{}
	switch {
	case r.State == Dropping:
		r.State = Dropped
	case r.State == Restoring:
		r.State, r.DroppedAt, r.RestoredAt = Serving, 0, thisWrite
	case e.oneCluster:
		r = r.newLife(Serving)
		r.Moved = e.moved
	default:
		r = r.opened()
		r.Moved = e.moved
	}
	return r, nil
}

// abort is the end of an import that has deleted its rows, whose revisions nobody will see.
type abort struct{}

func (abort) meets(s State) bool { return s == Importing }

func (abort) follow(r Record) (Record, error) {
	if r.DroppedAt != 0 {
		return r.closedForGood(), nil
	}
	return r.opened(), nil
}

// withdraw takes back a claim that has written no object.
type withdraw struct {
	atWork
	before Record
}

func (e withdraw) follow(Record) (Record, error) { return e.before, nil }

// importedAlong is the end of an import, for a prefix other than the one that it claimed.
// filled means that the import has written keys there. saved is nil unless its file describes the prefix.
type importedAlong struct {
	atRest
	filled bool
	saved  *Saved
}

func (e importedAlong) follow(r Record) (Record, error) {
	unused := r.State == Vacant
	if e.filled && r.State == Dropped {
		r = r.opened()
	}
	r = r.takingSaved(e.saved)
	if unused && !e.filled && e.saved != nil && e.saved.Closed {
		r = r.closedForGood()
	}
	return r, nil
}

// migrating is for the events that an early release stored in rows of its own. They leave a damaged record as it is.
type migrating struct{}

func (migrating) meets(State) bool { return true }

// importedEarlier is an import that an early release finished.
type importedEarlier struct {
	migrating
	at revision.Revision
}

func (e importedEarlier) follow(r Record) (Record, error) {
	if r.State != Damaged {
		r.Began = max(r.Began, e.at)
	}
	return r, nil
}

// begunEarlier is work that an early release left unfinished. A later command may have claimed it already.
type begunEarlier struct {
	migrating
	work  State
	notes Notes
}

func (e begunEarlier) follow(r Record) (Record, error) {
	if r.State != Damaged && r.Owner == "" {
		r.State, r.Owner, r.Notes = e.work, "an earlier release", e.notes
	}
	return r, nil
}
