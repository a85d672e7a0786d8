package cli

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/prometheus/common/model"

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

// observations are what status judges a database by.
type observations struct {
	database spannerdb.Name
	schema   schema.State
	// heads and expiring are nil if the schema is unusable.
	heads    *kv.Heads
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
	problems := o.retentionProblems(minRetention)
	if marker := transfer.MarkerOf(o.heads); marker != nil {
		return append(problems, fmt.Sprintf("an import into %s has not finished, so no apiserver serves it: "+
			"if it is not running, run it again to resume, or run `spannerstore import --abort`", marker.Prefix))
	}
	// Nothing expires while no apiserver runs, or has run since an import, and
	// that is no fault. Later commits show that one does.
	overdue := o.heads.Revision.Timestamp().Add(-expiryGrace)
	if stuck := o.expiredBefore(overdue); stuck > 0 && o.heads.Reset.Timestamp() < overdue {
		problems = append(problems, fmt.Sprintf("%d objects had expired over a minute before the last write, and are still there: "+
			"start an apiserver, or look for expiry errors in the logs of those that run", stuck))
	}
	return problems
}

func (o *observations) retentionProblems(minRetention time.Duration) []string {
	// Spanner's periods, like Prometheus' and unlike Go's, can count in days.
	versions, err := model.ParseDuration(o.versionRetention())
	changes, streamErr := model.ParseDuration(o.streamRetention())
	if err = cmp.Or(err, streamErr); err != nil {
		return []string{fmt.Sprintf("cannot read a retention period (%v): set it again, in hours", err)}
	}
	problems := []string{}
	if needed := max(minRetention, shortestRetention); time.Duration(versions) < needed {
		problems = append(problems, fmt.Sprintf("versions are kept for only %s: apply the DDL "+
			"ALTER DATABASE `%s` SET OPTIONS (version_retention_period = '%s')", o.versionRetention(), o.database.Database, wholeHours(needed)))
	}
	// A watch may start from any revision above the floor whose versions remain.
	uncompacted := o.heads.Revision.Timestamp().Sub(max(o.heads.Floor, o.heads.Origin).Timestamp())
	if time.Duration(changes) < max(min(uncompacted, time.Duration(versions)), shortestRetention) {
		problems = append(problems, fmt.Sprintf("changes are kept for only %s, less than watches may ask for: apply the DDL "+
			"ALTER CHANGE STREAM %s SET OPTIONS (retention_period = '%s')",
			o.streamRetention(), schema.ChangeStream, wholeHours(max(time.Duration(versions), 24*time.Hour))))
	}
	return problems
}

func wholeHours(d time.Duration) string { return fmt.Sprintf("%.0fh", math.Ceil(d.Hours())) }
