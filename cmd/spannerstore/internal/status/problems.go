package status

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/prometheus/common/model"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

const (
	// ShortestRetention is what the backend counts on, of versions and of changes.
	ShortestRetention = time.Hour
	// expiryGrace is far longer than a running apiserver takes to delete an expired object.
	expiryGrace = time.Minute
)

// Observations are what a database is judged by.
type Observations struct {
	database spannerdb.Name
	Schema   schema.State
	// The rest are zero until the contents have been read.
	engine.Revisions
	records  []engine.Record
	exports  []engine.Export
	awaiting error
	expiring []table.Row
}

// SchemaProblem returns nil if this build can use the schema.
func (o *Observations) SchemaProblem() error { return o.Schema.Problem(o.database.String()) }

// VersionRetention is as Spanner spells it. Without an option it is Spanner's default.
func (o *Observations) VersionRetention() string {
	return cmp.Or(o.Schema.DatabaseOptions["version_retention_period"], "1h")
}

// StreamRetention is VersionRetention for the change stream.
func (o *Observations) StreamRetention() string {
	if slices.Contains(o.Schema.Missing, schema.ChangeStream) {
		return "none"
	}
	return cmp.Or(o.Schema.StreamOptions["retention_period"], "7d")
}

func (o *Observations) expiredBefore(at revision.Timestamp) int {
	expired := 0
	for _, row := range o.expiring {
		if row.Deadline() < at {
			expired++
		}
	}
	return expired
}

// Problems returns what is wrong, each with its fix.
func (o *Observations) Problems(minRetention time.Duration) []string {
	if err := o.SchemaProblem(); err != nil {
		return []string{err.Error()}
	}
	problems := []string{}
	for _, err := range []error{o.versionRetentionProblem(minRetention), o.streamRetentionProblem(), o.awaiting} {
		if err != nil {
			problems = append(problems, err.Error())
		}
	}
	byCommand := o.Reset
	for _, export := range o.exports {
		byCommand = max(byCommand, export.Noted)
	}
	for _, record := range o.records {
		byCommand = max(byCommand, record.Began)
		if record.Unfinished() != nil {
			problems = append(problems, unfinishedProblem(record))
			byCommand = o.Revision
		}
	}
	// Nothing expires while no apiserver runs, or has run since an import or an
	// export, and that is no fault. Later commits show that one does.
	overdue := o.Revision.Timestamp().Add(-expiryGrace)
	if stuck := o.expiredBefore(overdue); stuck > 0 && byCommand.Timestamp() < overdue {
		problems = append(problems, fmt.Sprintf("%d objects had expired over a minute before the last write, and are still there: "+
			"start an apiserver, or look for expiry errors in the logs of those that run", stuck))
	}
	return problems
}

func unfinishedProblem(work engine.Record) string {
	if work.State != engine.Importing || work.CloneOf != "" {
		return work.Unfinished().Error()
	}
	next := "if it is not running, run it again to resume"
	if followed := transfer.FollowedTo(work); followed != 0 {
		next = fmt.Sprintf("it has followed its source to revision %d; finish it with `spannerstore cutover`, or stop the source's apiservers and run it without --follow", followed)
	}
	return fmt.Sprintf("an import into %s has not finished, so the database does not serve it yet: %s, or run %s", work.Prefix, next, engine.AbortCommand(work.Prefix))
}

func (o *Observations) versionRetentionProblem(minRetention time.Duration) error {
	versions, err := parsePeriod(o.VersionRetention())
	needed := max(minRetention, ShortestRetention)
	if err != nil || versions >= needed {
		return err
	}
	found := &diagnosis.Error{
		Cause: "versions are kept for only " + o.VersionRetention(),
		Fix:   "apply the DDL " + schema.SetVersionRetention(o.database.Database, needed),
	}
	if needed > schema.MostVersionRetention {
		found.Fix = "lower --min-retention, as Spanner keeps them for 7d at most"
	}
	return found
}

func (o *Observations) streamRetentionProblem() error {
	changes, err := parsePeriod(o.StreamRetention())
	if err != nil {
		return err
	}
	versions, _ := parsePeriod(o.VersionRetention()) // That is a problem of its own.
	// A watch may start from any revision above the floor whose versions remain.
	var uncompacted time.Duration
	if oldest := max(o.Floor, o.Origin); oldest != 0 {
		uncompacted = o.Revision.Timestamp().Sub(oldest.Timestamp())
	}
	if changes >= max(min(uncompacted, versions), ShortestRetention) {
		return nil
	}
	return &diagnosis.Error{
		Cause: "changes are kept for only " + o.StreamRetention() + ", less than watches may ask for",
		Fix: fmt.Sprintf("apply the DDL ALTER CHANGE STREAM %s SET OPTIONS (retention_period = '%s')",
			schema.ChangeStream, wholeHours(max(versions, 24*time.Hour))),
	}
}

// parsePeriod reads Spanner's periods, which like Prometheus' and unlike Go's can count in days.
func parsePeriod(text string) (time.Duration, error) {
	period, err := model.ParseDuration(text)
	if err != nil {
		return 0, &diagnosis.Error{Cause: "cannot read a retention period", Fix: "set it again, in hours", Evidence: err}
	}
	return time.Duration(period), nil
}

func wholeHours(d time.Duration) string { return fmt.Sprintf("%.0fh", math.Ceil(d.Hours())) }
