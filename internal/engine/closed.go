package engine

import (
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/internal/table"
)

// ClosedError refuses keys whose record keeps clients away, and says how to end that.
type ClosedError struct{ Record }

func (e *ClosedError) Error() string {
	switch e.State {
	case Vacant, Serving:
		return fmt.Sprintf("the cluster under %s is still in an etcd, so only a replica with --from-etcd may serve it; "+
			"finish the move with `spannerstore import --follow` and `cutover`. "+
			"If it has been called off, stop those replicas, and begin a new cluster there with `spannerstore open --prefix %[1]s`", e.Prefix)
	case Importing:
		return fmt.Sprintf("an import into %s is unfinished; %s, or remove it with %s", e.Prefix, e.howToFinish(), AbortCommand(e.Prefix))
	case Dropping:
		if e.DroppedAt == 0 {
			return fmt.Sprintf("a drop of %s is unfinished; finish it with `spannerstore drop --prefix %[1]s`, after which `%s` can undo it", e.Prefix, e.UndoCommand())
		}
		return fmt.Sprintf("a drop of %s is unfinished; finish it with `spannerstore drop --prefix %[1]s`, or undo it with `%s`", e.Prefix, e.UndoCommand())
	case Restoring:
		return fmt.Sprintf("the undoing of the drop of %s is unfinished; finish it with `spannerstore restore %s`, or give it up with `spannerstore drop %[2]s`", e.Prefix, e.flag())
	case Dropped:
		if !e.Undoable() {
			return fmt.Sprintf("%s has been dropped; begin a new cluster there with `spannerstore open %s`", e.Prefix, e.flag())
		}
		return fmt.Sprintf("%s has been dropped; undo that with `%s`, or begin a new cluster there with `spannerstore open %s`", e.Prefix, e.UndoCommand(), e.flag())
	case Damaged:
		return fmt.Sprintf("the record of %s is damaged, so no client is served there; replace it with `spannerstore open --prefix %[1]s`, "+
			"or for a tenant with `spannerstore tenant add` and its settings", e.Prefix)
	default:
		return fmt.Sprintf("%s is in the state %q, which only a later release of spannerstore knows", e.Prefix, e.State)
	}
}

func (r Record) howToFinish() string {
	switch {
	case r.CloneOf != "":
		return fmt.Sprintf("run `spannerstore tenant clone %s %s` again to finish it", r.CloneOf, r.TenantName())
	case r.Tenant && r.From != r.Prefix:
		return fmt.Sprintf("run `spannerstore import` again with %s to finish it", r.flag())
	case isWithinOwnKeys(r.Prefix):
		return fmt.Sprintf("run `spannerstore import` again to finish it with --tenant %s --prefix %s", table.FirstSegment(r.Prefix), r.From)
	case r.From != "" && r.From != r.Prefix:
		return fmt.Sprintf("run `spannerstore import` again to finish it with --prefix %s --to %s", r.From, r.Prefix)
	default:
		return "run `spannerstore import` again to finish it with --prefix " + r.Prefix
	}
}

// isWithinOwnKeys reports whether a prefix has two slashes in a row, which --prefix cannot name.
func isWithinOwnKeys(prefix string) bool { return strings.Contains(prefix, "//") }

// AbortCommand returns the command that removes an unfinished import into a prefix, in backquotes.
func AbortCommand(prefix string) string {
	if isWithinOwnKeys(prefix) {
		return "`spannerstore import --abort --tenant " + table.FirstSegment(prefix) + "`"
	}
	return "`spannerstore import --abort --prefix " + prefix + "`"
}

// UndoCommand returns the command that undoes a drop of the prefix. An earlier release or a manager has left no time of its own.
func (r Record) UndoCommand() string {
	if r.Closed() != nil && r.DroppedAt == 0 {
		return "spannerstore restore " + r.flag() + " --at TIME"
	}
	return "spannerstore restore " + r.flag()
}

// flag returns how a command is told of the record's prefix.
func (r Record) flag() string {
	if r.Tenant {
		return "--tenant " + r.TenantName()
	}
	return "--prefix " + r.Prefix
}
