package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/top"
)

// A terminal's control sequences. The screen is a second one, with no cursor and no wrapping of lines.
const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	toCorner    = "\x1b[H"
	clearLine   = "\x1b[2K"
	clearBelow  = "\x1b[J"
	inverse     = "\x1b[7m"
	plain       = "\x1b[m"
)

const (
	quitKeys = "qQ\x03\x04"
	keyHelp  = "Keys: a all, c cluster, r resource, n namespace, o object, m manager, q quit"
)

// showLive redraws a terminal until the user quits.
func showLive(cmd *cobra.Command, tally *top.Tally, source top.Source, groups []top.Group) error {
	terminal := cmd.OutOrStdout().(*os.File)
	ctx, quit := context.WithCancel(cmd.Context())
	defer quit()
	keys, stopReading := readKeys(terminal, quit)
	defer stopReading()
	fmt.Fprint(terminal, enterScreen+toCorner+"Measuring...")
	defer fmt.Fprint(terminal, leaveScreen)

	refresh := time.NewTimer(0)
	defer refresh.Stop()
	for measured := time.Now(); ; draw(terminal, tally, groups) {
		select {
		case <-ctx.Done():
			return nil
		case key := <-keys:
			groups = groupsForKey(key, groups)
		case <-refresh.C:
			tally.Fade(time.Since(measured))
			measured = time.Now()
			if err := tally.Measure(ctx, source); err != nil && ctx.Err() == nil {
				return err
			}
			refresh.Reset(refreshInterval)
		}
	}
}

func groupsForKey(key byte, shown []top.Group) []top.Group {
	for _, group := range top.Groups {
		if group[0] == key {
			return []top.Group{group}
		}
	}
	if key == 'a' {
		return top.Groups
	}
	return shown
}

func draw(terminal *os.File, tally *top.Tally, groups []top.Group) {
	width, height, err := term.GetSize(int(terminal.Fd()))
	if err != nil || width == 0 || height == 0 {
		width, height = 80, 24
	}
	var screen strings.Builder
	screen.WriteString(toCorner)
	for _, line := range tally.Report(groups, height).Screen(width, height-1) {
		if top.IsHeading(line) {
			line = fmt.Sprintf("%s%-*s%s", inverse, width, line, plain)
		}
		screen.WriteString(clearLine + line + "\r\n")
	}
	fmt.Fprintf(terminal, "%s%s\x1b[%dH%s", screen.String(), clearBelow, height, keyHelp)
}

// readKeys passes on each key as it is pressed, and calls quit for those that mean so. Without a keyboard, only a signal ends the view.
func readKeys(terminal *os.File, quit func()) (keys <-chan byte, stop func()) {
	// Closing this file ends a read of it, which is not so for standard input.
	keyboard, err := os.Open("/dev/tty")
	if err != nil {
		return nil, func() {}
	}
	before, err := term.MakeRaw(int(terminal.Fd()))
	if err != nil {
		return nil, func() { _ = keyboard.Close() }
	}
	pressed := make(chan byte, 1)
	var reading sync.WaitGroup
	reading.Go(func() {
		defer quit()
		for key := make([]byte, 1); ; {
			if _, err := keyboard.Read(key); err != nil || strings.Contains(quitKeys, string(key)) {
				return
			}
			select {
			case pressed <- key[0]:
			default:
			}
		}
	})
	return pressed, func() {
		_ = keyboard.Close()
		reading.Wait()
		_ = term.Restore(int(terminal.Fd()), before) // Nothing else could be done about it.
	}
}
