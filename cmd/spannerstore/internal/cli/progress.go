package cli

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/spannerstore/spannerstore/internal/progress"
)

// lineInterval keeps the log of a long job short.
const lineInterval = 5 * time.Second

// progressDisplay is a progress.Reporter whose last phase must be ended.
type progressDisplay interface {
	progress.Reporter
	// End ends the phase, if there is one, so that other output can follow.
	End()
}

// newProgress draws a bar on a terminal, and writes plain lines anywhere else.
func newProgress(w io.Writer) progressDisplay {
	// A bar draws itself with control characters, and shows no stored text.
	if escaping, ok := w.(escapingWriter); ok {
		w = escaping.to
	}
	if isTerminal(w) {
		return &barProgress{w: w}
	}
	return &lineProgress{w: w}
}

// isTerminal takes a command's input or one of its outputs.
func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// barProgress drops the bar's errors: the work goes on without a terminal.
type barProgress struct {
	w   io.Writer
	bar *progressbar.ProgressBar
}

func (p *barProgress) Begin(phase string, total int64) {
	p.End()
	p.bar = progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(p.w),
		progressbar.OptionSetDescription(phase),
		progressbar.OptionSetRenderBlankState(true), // The rate is measured from the first drawing.
		progressbar.OptionShowCount(),
		progressbar.OptionShowIts(),
		progressbar.OptionSetPredictTime(true),
		progressbar.OptionSetItsString("objects"),
		progressbar.OptionSetWidth(20),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetSpinnerChangeInterval(0), // Any other starts a goroutine.
	)
}

func (p *barProgress) Advance(objects int) { _ = p.bar.Add(objects) }

func (p *barProgress) End() {
	if p.bar != nil {
		_ = p.bar.Clear()
		p.bar = nil
	}
}

type lineProgress struct {
	w              io.Writer
	phase          string // empty between phases
	done, total    int64
	began, printed time.Time
}

func (p *lineProgress) Begin(phase string, total int64) {
	p.End()
	*p = lineProgress{w: p.w, phase: phase, total: total, began: time.Now(), printed: time.Now()}
	// It may be a wait, in which nothing advances.
	if total < 0 {
		fmt.Fprintln(p.w, phase)
	}
}

func (p *lineProgress) Advance(objects int) {
	p.done += int64(objects)
	if time.Since(p.printed) >= lineInterval {
		p.print()
	}
}

func (p *lineProgress) End() {
	if p.phase != "" {
		p.print()
		p.phase = ""
	}
}

func (p *lineProgress) print() {
	p.printed = time.Now()
	if p.total < 0 && p.done == 0 {
		return
	}
	if p.total < 0 {
		fmt.Fprintf(p.w, "%s: %d\n", p.phase, p.done)
		return
	}
	left := ""
	if elapsed := time.Since(p.began); elapsed >= lineInterval && 0 < p.done && p.done < p.total {
		estimate := time.Duration(float64(elapsed) * float64(p.total-p.done) / float64(p.done))
		left = fmt.Sprintf(", about %s left", max(estimate.Round(time.Second), time.Second))
	}
	// A source that is in use may have grown since it was counted.
	fmt.Fprintf(p.w, "%s: %d of %d%s\n", p.phase, p.done, max(p.total, p.done), left)
}

// historyProgress writes plain lines on a terminal too, as changes may be printed between them. A short read gets none.
func historyProgress(w io.Writer) func(read, total time.Duration) {
	printed := time.Now()
	return func(read, total time.Duration) {
		if time.Since(printed) >= lineInterval {
			printed = time.Now()
			fmt.Fprintf(w, "reading the history: %s of %s\n", read.Round(time.Second), total.Round(time.Second))
		}
	}
}
