package cli

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type followReport struct {
	// SourceRevision is zero if this run had no verified copy yet.
	SourceRevision int64 `json:"sourceRevision,string"`
	TakenOver      bool  `json:"takenOver"`
}

func (r followReport) text() string {
	switch {
	case r.TakenOver:
		return "Stopped following, as another command has taken the import over.\n"
	case r.SourceRevision == 0:
		return "Stopped before mirroring began. The same command resumes.\n"
	default:
		return fmt.Sprintf("Stopped following at source revision %d. The same command resumes, and without --follow it finishes the import.\n", r.SourceRevision)
	}
}

// mirror is import --follow, for which an interrupt or a successor is the ordinary end.
func (c *importCommand) mirror(cmd *cobra.Command, database *engine.Engine, progress progressDisplay) (report, error) {
	etcd, err := c.openEtcd(cmd)
	if err != nil {
		return nil, err
	}
	defer etcd.Close()
	lines := &lagLines{cmd: cmd, progress: progress}
	err = transfer.Follow(cmd.Context(), database, etcd, c.options(cmd, progress), lines)
	takenOver := errors.Is(err, engine.ErrTakenOver)
	if !takenOver && cmd.Context().Err() == nil {
		return nil, err
	}
	if takenOver {
		cmd.PrintErrf("Note: %v.\n", err)
	}
	return followReport{SourceRevision: lines.revision, TakenOver: takenOver}, nil
}

// lagLines prints a line when following starts or stops working, and at intervals between.
type lagLines struct {
	cmd      *cobra.Command
	progress progressDisplay
	revision int64
	failing  bool
	printed  time.Time
}

func (l *lagLines) Mirrored(lag transfer.Lag) {
	if l.revision == 0 {
		l.progress.End()
		l.cmd.PrintErrln("The copy is verified. To finish, leave this running, stop the apiservers, and run the same command without --follow.")
	}
	l.revision = lag.Revision
	l.print(false, fmt.Sprintf("following: at source revision %d, lag %.1f s (%d revisions)", lag.Revision, lag.Time.Seconds(), lag.Revisions))
}

func (l *lagLines) Retrying(err error) {
	l.print(true, fmt.Sprintf("not in step, and trying again: %v", err))
}

func (l *lagLines) print(failing bool, line string) {
	if failing != l.failing || time.Since(l.printed) >= lineInterval {
		l.progress.End()
		l.cmd.PrintErrln(line)
		l.failing, l.printed = failing, time.Now()
	}
}
