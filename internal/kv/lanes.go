package kv

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
)

const noLane = -1

// lanePicker gives each of a process's committers a lane of its own. Processes
// do not agree on lanes: sharing one causes aborts, and an abort a move.
type lanePicker struct {
	mu     sync.Mutex
	random *rand.Rand
	held   [revision.Lanes]bool
}

func newLanePicker(seed uint64) *lanePicker {
	return &lanePicker{random: rand.New(rand.NewPCG(seed, 0))}
}

// move trades a lane for the longest idle of a few random ones. Taking the longest
// idle of all would send two processes that just collided to the same lane.
func (p *lanePicker) move(from int, state *Heads) int {
	const candidates = 4
	p.mu.Lock()
	defer p.mu.Unlock()
	best, seen := noLane, 0
	for _, lane := range p.random.Perm(revision.Lanes) {
		if p.held[lane] {
			continue
		}
		if best == noLane || state != nil && state.Lanes[lane].Revision < state.Lanes[best].Revision {
			best = lane
		}
		if seen++; seen == candidates {
			break
		}
	}
	if from != noLane {
		p.held[from] = false
	}
	p.held[best] = true
	return best
}

// pause returns how long to wait after aborts in a row. The first rerun is at once.
func (p *lanePicker) pause(aborts int) time.Duration {
	if aborts < 2 {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Duration(p.random.Int64N(int64(time.Millisecond) << min(aborts-2, 4)))
}
