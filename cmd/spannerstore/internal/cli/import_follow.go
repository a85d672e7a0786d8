package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type followReport struct {
	// SourceRevision is zero if this run had no verified copy yet.
	SourceRevision int64 `json:"sourceRevision,string"`
	TakenOver      bool  `json:"takenOver"`
	// Moved means that the command which took over was a cutover, and has switched.
	Moved bool `json:"moved"`
}

func (r followReport) text() string {
	switch {
	case r.Moved:
		return "Stopped following, as the cluster has moved to Spanner.\n"
	case r.TakenOver:
		return "Stopped following, as another command has taken the import over.\n"
	case r.SourceRevision == 0:
		return "Stopped before mirroring began. The same command resumes.\n"
	default:
		return fmt.Sprintf("Stopped following at source revision %d. The same command resumes.\n", r.SourceRevision)
	}
}

// mirror is import --follow, for which an interrupt or a successor is the ordinary end.
func (c *importCommand) mirror(s session, options transfer.ImportOptions) (report, error) {
	etcd, err := c.openEtcd(s.Context())
	if err != nil {
		return nil, err
	}
	defer etcd.Close()
	lines := &lagLines{session: s}
	err = transfer.Follow(s.Context(), s.database, etcd, options, lines)
	takenOver := errors.Is(err, engine.ErrTakenOver)
	if !takenOver && s.Context().Err() == nil {
		return nil, err
	}
	moved := errors.Is(err, transfer.ErrMoved)
	if takenOver && !moved {
		s.tell("Note: %v.", err)
	}
	return followReport{SourceRevision: lines.revision, TakenOver: takenOver, Moved: moved}, nil
}

// lagLines prints a line when following starts or stops working, and at intervals between.
type lagLines struct {
	session
	revision int64
	failing  bool
	printed  time.Time
}

func (l *lagLines) Mirrored(lag transfer.Lag) {
	if l.revision == 0 {
		l.tell("The copy is verified. Leave this running, and finish with `spannerstore cutover`. " +
			"If the source is kine or is shared, stop the apiservers instead, and run this command without --follow.")
	}
	l.revision = lag.Revision
	l.show(false, fmt.Sprintf("following: at source revision %d, lag %.1f s (%s)", lag.Revision, lag.Time.Seconds(), english.Plural(int(lag.Revisions), "revision", "")))
}

func (l *lagLines) Retrying(err error) {
	l.show(true, fmt.Sprintf("not in step, and trying again: %v", err))
}

func (l *lagLines) StandingBy() {
	l.tell("A cutover has begun. This command goes on following if that is given up.")
	l.printed = time.Time{}
}

func (l *lagLines) show(failing bool, line string) {
	if failing != l.failing || time.Since(l.printed) >= lineInterval {
		l.tell("%s", line)
		l.failing, l.printed = failing, time.Now()
	}
}
