package cli

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/prometheus/common/model"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

const (
	// shortestRetention is what the backend counts on, of versions and of changes.
	shortestRetention = time.Hour
	// expiryGrace is far longer than a running apiserver takes to delete an expired object.
	expiryGrace = time.Minute
)

// observations are what status and check judge a database by.
type observations struct {
	database spannerdb.Name
	schema   schema.State
	// The rest are nil if the schema is unusable.
	heads    *kv.Heads
	records  []engine.Record
	expiring []table.Row
}

// The defaults below are Spanner's.

func (o *observations) versionRetention() string {
	return cmp.Or(o.schema.DatabaseOptions["version_retention_period"], "1h")
}

func (o *observations) streamRetention() string {
	if slices.Contains(o.schema.Missing, schema.ChangeStream) {
		return "none"
	}
	return cmp.Or(o.schema.StreamOptions["retention_period"], "7d")
}

func (o *observations) expiredBefore(at revision.Timestamp) int {
	expired := 0
	for _, row := range o.expiring {
		if row.Deadline() < at {
			expired++
		}
	}
	return expired
}

// problems returns what is wrong, each with its fix.
func (o *observations) problems(minRetention time.Duration) []string {
	if err := o.schema.Problem(o.database.String()); err != nil {
		return []string{err.Error()}
	}
	problems := []string{}
	for _, err := range []error{o.versionRetentionProblem(minRetention), o.streamRetentionProblem()} {
		if err != nil {
			problems = append(problems, err.Error())
		}
	}
	imported := o.heads.Reset
	for _, record := range o.records {
		imported = max(imported, record.Began)
		if record.Unfinished() != nil {
			problems = append(problems, unfinishedProblem(record))
			imported = o.heads.Revision
		}
	}
	// Nothing expires while no apiserver runs, or has run since an import, and
	// that is no fault. Later commits show that one does.
	overdue := o.heads.Revision.Timestamp().Add(-expiryGrace)
	if stuck := o.expiredBefore(overdue); stuck > 0 && imported.Timestamp() < overdue {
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
		next = fmt.Sprintf("it has followed its source to revision %d; stop the source's apiservers and run it without --follow", followed)
	}
	return fmt.Sprintf("an import into %s has not finished, so no apiserver serves it: %s, or run %s", work.Prefix, next, engine.AbortCommand(work.Prefix))
}

func (o *observations) versionRetentionProblem(minRetention time.Duration) error {
	versions, err := parsePeriod(o.versionRetention())
	needed := max(minRetention, shortestRetention)
	if err != nil || versions >= needed {
		return err
	}
	found := &diagnosis.Error{
		Cause: "versions are kept for only " + o.versionRetention(),
		Fix:   "apply the DDL " + schema.SetVersionRetention(o.database.Database, needed),
	}
	if needed > schema.MostVersionRetention {
		found.Fix = "lower --min-retention, as Spanner keeps them for 7d at most"
	}
	return found
}

func (o *observations) streamRetentionProblem() error {
	changes, err := parsePeriod(o.streamRetention())
	if err != nil {
		return err
	}
	versions, _ := parsePeriod(o.versionRetention()) // That is a problem of its own.
	// A watch may start from any revision above the floor whose versions remain.
	var uncompacted time.Duration
	if oldest := max(o.heads.Floor, o.heads.Origin); oldest != 0 {
		uncompacted = o.heads.Revision.Timestamp().Sub(oldest.Timestamp())
	}
	if changes >= max(min(uncompacted, versions), shortestRetention) {
		return nil
	}
	return &diagnosis.Error{
		Cause: "changes are kept for only " + o.streamRetention() + ", less than watches may ask for",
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
