package checker

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/anishathalye/porcupine"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// register is the model of one key. Its state is an Object.
var register = porcupine.Model{
	Init: func() any { return Object{} },
	Step: func(state, input, _ any) (bool, any) {
		current, op := state.(Object), input.(Operation)
		switch {
		case op.Verb == Get:
			return op.Revision == current.Revision && op.Value == current.Value, current
		case op.Outcome == Conflict:
			return op.Expect != current.Revision, current
		case op.Verb == Delete:
			return op.Expect == current.Revision && op.Revision > current.Revision, Object{}
		default:
			return op.Expect == current.Revision && op.Revision > current.Revision, op.Object
		}
	},
}

func checkLinearizable(h *History, truth Truth) error {
	operations, err := resolve(h.Operations, truth.Log)
	if err != nil {
		return err
	}
	byKey := map[string][]porcupine.Operation{}
	for _, op := range operations {
		byKey[op.Key] = append(byKey[op.Key], porcupine.Operation{Input: op, Call: op.Call, Return: op.Return})
	}
	for key, operations := range byKey {
		if !porcupine.CheckOperations(register, operations) {
			return fmt.Errorf("no order explains the %d operations on %s", len(operations), key)
		}
	}
	return nil
}

// resolve pairs each logged change with the one write that made it, or with the
// expiry of a TTL. Unknown writes that made none are left out.
func resolve(recorded []Operation, log []Change) ([]Operation, error) {
	type attempt struct {
		verb       Verb
		key, value string
		expect     revision.Revision
	}
	var resolved []Operation
	acknowledged := map[revision.Revision]Operation{}
	unknown := map[attempt][]Operation{}
	for _, op := range slices.SortedFunc(slices.Values(recorded), func(a, b Operation) int { return cmp.Compare(a.Call, b.Call) }) {
		switch op.Outcome {
		case Applied:
			if other, taken := acknowledged[op.Revision]; taken {
				return nil, fmt.Errorf("%+v and %+v were given one revision", other, op)
			}
			acknowledged[op.Revision] = op
		case Unknown:
			same := attempt{op.Verb, op.Key, op.Value, op.Expect}
			unknown[same] = append(unknown[same], op)
		default:
			resolved = append(resolved, op)
		}
	}
	last := map[string]Operation{}
	for _, change := range log {
		previous := last[change.Key]
		made := attempt{Put, change.Key, change.Value, previous.Revision}
		if change.Kind == table.Deleted {
			made.verb = Delete
		}
		op, known := acknowledged[change.Revision]
		switch candidates := unknown[made]; {
		case known && made == attempt{op.Verb, op.Key, op.Value, op.Expect}:
			delete(acknowledged, change.Revision)
		case known:
			return nil, fmt.Errorf("%+v was acknowledged, but the log has %+v", op, change)
		case made.verb == Delete && previous.TTL > 0 && change.Revision.Timestamp().Sub(previous.Revision.Timestamp()) >= previous.TTL:
			op = Operation{Call: previous.Call, Return: math.MaxInt64, Verb: Delete, Object: change.Object, Expect: made.expect}
		case len(candidates) > 0:
			op, unknown[made] = candidates[0], candidates[1:]
			op.Revision, op.Return = change.Revision, math.MaxInt64
		default:
			return nil, fmt.Errorf("no write explains %+v: it was applied twice, reported as a conflict, or expired early", change)
		}
		resolved = append(resolved, op)
		if last[change.Key] = op; made.verb == Delete {
			delete(last, change.Key)
		}
	}
	for _, op := range acknowledged {
		return nil, fmt.Errorf("%+v was acknowledged, and is lost", op)
	}
	return resolved, nil
}

// checkRisingRevisions spans keys: whatever revision anyone has been shown, a
// write that starts later gets a higher one, and a current list no lower one. So
// no bookmark was above the current revision either.
func checkRisingRevisions(h *History, truth Truth) error {
	for i := 1; i < len(truth.Log); i++ {
		if truth.Log[i].Revision <= truth.Log[i-1].Revision {
			return fmt.Errorf("%+v follows %+v", truth.Log[i], truth.Log[i-1])
		}
	}
	type moment struct {
		at       int64
		revision revision.Revision
		// starts is true for a call, whose result must be at least its revision.
		starts bool
	}
	var moments []moment
	for _, op := range h.Operations {
		moments = append(moments, moment{at: op.Return, revision: op.Revision})
		if op.Outcome == Applied {
			moments = append(moments, moment{op.Call, op.Revision - 1, true})
		}
	}
	for _, list := range h.Lists {
		moments = append(moments, moment{at: list.Return, revision: list.Revision})
		if list.Latest {
			moments = append(moments, moment{list.Call, list.Revision, true})
		}
	}
	for _, watch := range h.Watches {
		for _, event := range watch.Events {
			moments = append(moments, moment{at: event.Received, revision: event.Revision})
		}
	}
	slices.SortFunc(moments, func(a, b moment) int { return cmp.Compare(a.at, b.at) })
	var shown revision.Revision
	for _, m := range moments {
		if !m.starts {
			shown = max(shown, m.revision)
		} else if m.revision < shown {
			return fmt.Errorf("a call at time %d took effect at revision %d, after %d had been shown", m.at, m.revision, shown)
		}
	}
	return nil
}
