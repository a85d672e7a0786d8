package kv

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// lanePicker gives each of a process's transactions a lane of its own. Processes
// do not agree on lanes: sharing one causes aborts, and an abort a move.
type lanePicker struct {
	mu     sync.Mutex
	random *rand.Rand
	// taken lanes are in use, or in idle, whose last is the one that worked most recently.
	taken [revision.Lanes]bool
	idle  []int
}

func newLanePicker(seed uint64) *lanePicker {
	return &lanePicker{random: rand.New(rand.NewPCG(seed, 0))}
}

// take returns a lane that has worked, or else the longest idle of a few random
// ones. The longest idle of all would send two processes that just collided to the same lane.
func (p *lanePicker) take(heads *Heads) (lane int) {
	const candidates = 4
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		lane, p.idle = p.idle[last], p.idle[:last]
		return lane
	}
	seen := 0
	for _, other := range p.random.Perm(revision.Lanes) {
		if p.taken[other] {
			continue
		}
		if seen == 0 || heads != nil && heads.Lanes[other].Revision < heads.Lanes[lane].Revision {
			lane = other
		}
		seen++
		if seen == candidates {
			break
		}
	}
	p.taken[lane] = true
	return lane
}

// release keeps a lane that worked for the next transaction.
func (p *lanePicker) release(lane int, worked bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.taken[lane] = worked
	if worked {
		p.idle = append(p.idle, lane)
	}
}

// pause returns how long to wait before a rerun. The first is at once.
func (p *lanePicker) pause(rerun int, longest time.Duration) time.Duration {
	if rerun < 2 {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Duration(p.random.Int64N(int64(longest >> max(6-rerun, 0))))
}
