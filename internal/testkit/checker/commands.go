package checker

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Job is what a command was asked to do.
type Job string

// The jobs.
const (
	Import Job = "import"
	Abort  Job = "abort"
	Drop   Job = "drop"
)

// Command is one run of the operator's command.
type Command struct {
	Job Job
	// Source is an import's values, by key.
	Source map[string]string
	// Planned is no lower than the revision of any object that a drop's plan showed.
	Planned revision.Revision
	// Succeeded is from History.Now, or zero if the command failed.
	Succeeded int64

	// The rest comes from the database. Claimed and Last are the revisions of
	// its first and last change to the cluster's record or objects, or zero.
	Claimed, Last revision.Revision
	Changes       []Change
}

// Guest is one cluster that commands and a client work on at once.
type Guest struct {
	// Log is every change to its objects, in order.
	Log      []Change
	Commands []Command
	// Reads are the client's lists that were answered.
	Reads []List
}

// replaced returns the revision of the object that a change replaced or deleted, or zero.
func (g Guest) replaced(change Change) (last revision.Revision) {
	for _, earlier := range g.Log {
		if earlier.Key == change.Key && earlier.Revision < change.Revision && change.Kind != table.Created {
			last = earlier.Revision
		}
	}
	return last
}

func (g Guest) imported(rev revision.Revision) bool {
	return slices.ContainsFunc(g.Commands, func(command Command) bool {
		return command.Job == Import && slices.ContainsFunc(command.Changes, func(c Change) bool { return c.Revision == rev })
	})
}

// checkHarmless wants a command to change only what its plan showed, and nothing once another has begun.
func checkHarmless(h *History, _ Truth) error {
	g := h.Guest
	writers := slices.DeleteFunc(slices.Clone(g.Commands), func(c Command) bool { return c.Claimed == 0 })
	slices.SortFunc(writers, func(a, b Command) int { return cmp.Compare(a.Claimed, b.Claimed) })
	for i, command := range writers {
		// A commit that read the record may share its timestamp with the next, which replaces the record.
		if i+1 < len(writers) && command.Last.Timestamp() > writers[i+1].Claimed.Timestamp() {
			return fmt.Errorf("the %s of %d wrote at %d, after the %s of %d had taken over",
				command.Job, command.Claimed, command.Last, writers[i+1].Job, writers[i+1].Claimed)
		}
		for _, change := range command.Changes {
			if !g.planned(command, change) {
				return fmt.Errorf("the %s of %d made the change %+v, which was not in its plan", command.Job, command.Claimed, change)
			}
		}
	}
	return nil
}

func (g Guest) planned(command Command, change Change) bool {
	replaced := g.replaced(change)
	if command.Job == Drop {
		return change.Kind == table.Deleted && replaced <= command.Planned
	}
	value, inSource := command.Source[change.Key]
	if change.Kind == table.Deleted {
		return !inSource && g.imported(replaced)
	}
	return inSource && change.Value == value && (replaced == 0 || g.imported(replaced))
}

// checkConfined wants a client to see nothing of an earlier life, nor of unfinished work.
func checkConfined(h *History, _ Truth) error {
	g := h.Guest
	for _, read := range g.Reads {
		for _, command := range g.Commands {
			// A claim that was withdrawn has changed nothing, and leaves the past readable.
			if len(command.Changes) > 0 && command.Claimed <= read.Revision && read.Revision < command.Last {
				return fmt.Errorf("a list was answered at %d, in the middle of the %s of %d", read.Revision, command.Job, command.Claimed)
			}
		}
		for _, item := range read.Items {
			for _, command := range g.Commands {
				// An abort keeps what a client wrote just before the import began.
				removed := command.Job == Drop || command.Job == Abort && g.imported(item.Revision)
				if ended := command.Succeeded != 0 && command.Succeeded < read.Call; removed && ended && item.Revision < command.Last {
					return fmt.Errorf("a list at %d had %+v, from before the %s that ended at %d", read.Revision, item, command.Job, command.Last)
				}
			}
		}
	}
	return nil
}
