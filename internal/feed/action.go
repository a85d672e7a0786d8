package feed

import (
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// action is something that the machine asks of its loop. Actions are done in order.
type action interface{ isAction() }

// These are the methods of Sink.
type (
	publish struct {
		changes []table.Change
		through revision.Revision
	}
	skipChanges struct{ upTo revision.Revision }
	endWatches  struct {
		below  revision.Revision
		reason string
	}
)

// These ask for reads, whose results come back as events.
type (
	readHeads struct{}
	// fetch is a repair if a stream should have brought its commits by now.
	fetch struct {
		gap    table.Run
		repair bool
	}
	readWindow struct{ from, to revision.Revision }
	// cancelReads ends the fetches and the window in flight, which still report back.
	cancelReads struct{}
)

// These tell others.
type (
	reportExternal struct {
		at   revision.Timestamp
		keys []string
	}
	// announce is a change of state, with its cause.
	announce struct {
		state state
		cause error
	}
)

func (publish) isAction()        {}
func (skipChanges) isAction()    {}
func (endWatches) isAction()     {}
func (readHeads) isAction()      {}
func (fetch) isAction()          {}
func (readWindow) isAction()     {}
func (cancelReads) isAction()    {}
func (reportExternal) isAction() {}
func (announce) isAction()       {}
