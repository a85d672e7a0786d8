package engine

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/usage"
)

const (
	beganAt, droppedAt, lastWritten, writtenNow revision.Revision = 10, 20, 30, 40
)

// startingPoints are a record in each state. The last three are dropped: by an operator, past undoing, and by a manager.
var startingPoints = []Record{
	{State: Vacant}, {State: Serving}, {State: Importing}, {State: Importing, DroppedAt: droppedAt},
	{State: Dropping, DroppedAt: droppedAt}, {State: Restoring, DroppedAt: droppedAt}, {State: Damaged}, {State: "later"},
	{State: Dropped, DroppedAt: droppedAt}, {State: Dropped, DroppedAt: beganAt}, {State: Dropped},
}

// actor is who causes an event.
type actor int

const (
	byClient actor = iota
	byManager
	byWork
	byFile
	byOperator
)

var (
	ownQuota  = usage.Quota{Bytes: 1, WritesPerSecond: 2}
	generous  = &Saved{Tenant: true, Settings: Settings{OwnKeys: true, Quota: usage.Quota{Bytes: usage.Unlimited, WritesPerSecond: usage.Unlimited}}}
	shortName = map[string]State{"V": Vacant, "S": Serving, "I": Importing, "G": Dropping, "D": Dropped, "R": Restoring}
)

// outcomes has a word for each starting point of a tenant: the next state, with a star
// if a new life begins, or a dash for a refusal. A question mark allows it only if a manager has removed the tenant.
var outcomes = []struct {
	event event
	by    actor
	want  string
}{
	{clientWrite{tenant: true}, byClient, "S  S  -  -  -  -  -  -  -  -  -"},
	{clientWrite{}, byClient, "S  S  -  -  -  -  -  -  -  -  -"},
	{clientWrite{administers: true}, byClient, "S  S  -  -  -  -  -  -  -  -  S*?"},
	{setGrant{grant: Granted}, byManager, "S  S  -  -  -  -  -  -  -  -  S*?"},
	{setGrant{grant: Ungranted}, byManager, "S  S  -  -  -  -  -  -  -  -  S*?"},
	{setGrant{grant: Removed}, byManager, "S  S  -  -  -  -  -  -  -  -  S*?"},
	{setGrant{grant: Removed, empty: true}, byManager, "D  D  -  -  -  -  -  -  -  -  D*?"},
	{open{}, byWork, "V  S  -  -  -  -  S* -  S* S* S*"},
	{await{}, byWork, "V  S  -  -  -  -  -  -  -  -  -"},
	{begin{work: Importing}, byWork, "I  I  I  I  -  -  -  -  I  I  I"},
	{begin{work: Dropping}, byWork, "G  G  -  -  G  G  -  -  G  G  G"},
	{begin{work: Restoring}, byWork, "-  -  -  -  R  R  -  -  R  -  R"},
	{begin{work: Serving}, byWork, "-  -  -  -  -  -  -  -  -  -  -"},
	{saveNotes{}, byWork, "-  -  I  I  G  R  -  -  -  -  -"},
	{finish{}, byWork, "-  -  S* S* D  S  -  -  -  -  -"},
	{finish{oneCluster: true}, byWork, "-  -  S* S* D  S  -  -  -  -  -"},
	{abort{}, byWork, "-  -  S* D* -  -  -  -  -  -  -"},
	{importedAlong{}, byWork, "V  S  -  -  -  -  -  -  D  D  D"},
	{importedAlong{filled: true}, byWork, "V  S  -  -  -  -  -  -  S* S* S*"},
	{begin{work: Importing, saved: generous}, byFile, "I  I  I  I  -  -  -  -  I  I  I"},
	{importedAlong{saved: generous}, byFile, "S  S  -  -  -  -  -  -  D  D  D"},
	{importedAlong{saved: &Saved{Tenant: true, Closed: true}}, byFile, "D* S  -  -  -  -  -  -  D  D  D"},
	{setTenant{access: ReadOnly}, byOperator, "S  S  -  -  -  -  -  -  D  D  D"},
	{addTenant{}, byOperator, "-  -  -  -  -  -  S* -  S* S* S*"},
}

// everyTenant yields each starting point with every access and grant.
func everyTenant(visit func(point int, r Record)) {
	for point, r := range startingPoints {
		for _, access := range []Access{Full, ReadOnly, Suspended, "later"} {
			for _, grant := range []Grant{Granted, Ungranted, Removed} {
				r.Prefix, r.Tenant, r.Began, r.written = "/a/", true, beganAt, lastWritten
				r.Settings, r.Grant = Settings{Access: access, Quota: ownQuota}, grant
				visit(point, r)
			}
		}
	}
}

func TestEveryEventInEveryStateAndAccess(t *testing.T) {
	for _, row := range outcomes {
		everyTenant(func(point int, before Record) {
			what := fmt.Sprintf("%#v on %s", row.event, before.encode())
			want, conditional := strings.CutSuffix(strings.Fields(row.want)[point], "?")
			after, err := next(before, row.event)
			if want == "-" || conditional && before.Grant != Removed {
				require.Error(t, err, what)
				return
			}
			require.NoError(t, err, what)
			after = decodeRecord(table.Row{Key: table.RecordPrefix + after.Prefix, Value: after.encode(), Revision: writtenNow})

			require.Equal(t, shortName[want[:1]], after.State, what)
			require.Equal(t, strings.HasSuffix(want, "*"), after.Began != beganAt, what)
			require.True(t, after.Tenant, what)
			require.GreaterOrEqual(t, after.floor(), before.Began, what)
			if row.by != byOperator {
				require.Equal(t, before.Settings, after.Settings, what)
			}
			if _, adds := row.event.(addTenant); row.by != byManager && !adds {
				require.Equal(t, before.Grant, after.Grant, what)
			}
			if before.Closed() != nil && after.Closed() == nil {
				require.Equal(t, writtenNow, after.floor(), "clients could see what was closed: %s", what)
			}
		})
	}
}

func TestWithdrawnClaimLeavesTheRecordAsItWas(t *testing.T) {
	everyTenant(func(_ int, before Record) {
		for _, work := range []State{Importing, Dropping} {
			if claimed, err := next(before, begin{work: work, owner: "o", saved: generous}); err == nil {
				after, err := next(claimed, withdraw{before: before})
				require.NoError(t, err)
				require.Equal(t, before, after)
			}
		}
	})
}

func TestPrefixWithoutATenantWaitsForAClient(t *testing.T) {
	for want, events := range map[State][]event{
		Vacant:  {begin{work: Importing}, finish{}, begin{work: Importing}, abort{}, begin{work: Dropping}, finish{}, open{}},
		Serving: {begin{work: Importing}, finish{oneCluster: true}, begin{work: Dropping}, finish{}, begin{work: Restoring}, finish{}},
		Dropped: {clientWrite{}, begin{work: Dropping}, finish{}, begin{work: Importing}, abort{}},
	} {
		r := Record{Prefix: "/a/b/", State: Vacant}
		for i, e := range events {
			after, err := next(r, e)
			require.NoError(t, err)
			r = after.storedAt(revision.Revision(i + 1))
		}
		require.Equal(t, want, r.State)
		require.False(t, r.Tenant || r.Undoable())
	}
}

func TestFileOnlyNarrowsAccess(t *testing.T) {
	order := []Access{Full, ReadOnly, Suspended}
	for i, here := range order {
		for j, saved := range order {
			after, err := next(Record{State: Serving, Tenant: true, Settings: Settings{Access: here}}, importedAlong{saved: &Saved{Tenant: true, Settings: Settings{Access: saved}}})
			require.NoError(t, err)
			require.Equal(t, order[max(i, j)], after.Access)
		}
	}
}

func TestAccessAndGrantAreStoredWhereEveryReleaseHeedsThem(t *testing.T) {
	for stored, want := range map[string]Record{
		"suspended":           {Settings: Settings{Access: Suspended}},
		"ungranted":           {Grant: Ungranted},
		"removed":             {Grant: Removed},
		"read-only,ungranted": {Settings: Settings{Access: ReadOnly}, Grant: Ungranted},
		"not-removed":         {Settings: Settings{Access: "not-removed"}},
	} {
		want.State = Serving
		text := fmt.Sprintf(`{"state":"serving","access":%q}`, stored)
		require.Equal(t, want, decodeRecord(table.Row{Value: []byte(text)}))
		require.JSONEq(t, text, string(want.encode()))
	}
	require.JSONEq(t, `{"state":"dropped","droppedAt":"20","access":"dropped"}`, string(Record{State: Dropped, DroppedAt: droppedAt}.encode()))
}

func TestAnAlarmIsGivenUpByEveryLaterClaimAndOutlivesTheImport(t *testing.T) {
	after := func(r Record, e event) Record {
		r, err := next(r, e)
		require.NoError(t, err)
		return r
	}
	r := Record{State: Vacant}
	for alarm := range uint64(2 * mostGivenUp) {
		r = after(r, begin{work: Importing, notes: Notes{Alarm: alarm + 1}})
		require.NotContains(t, r.GivenUp, r.Alarm)
	}
	require.Len(t, r.GivenUp, mostGivenUp)
	switched := after(r, finish{oneCluster: true, moved: Moved{Alarm: r.Alarm}})
	require.NotContains(t, after(switched, begin{work: Dropping}).GivenUp, r.Alarm)
	require.Contains(t, after(after(r, begin{work: Importing}), abort{}).GivenUp, r.Alarm)
}
