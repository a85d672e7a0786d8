package checker

import (
	"fmt"
	"time"
)

// readFactor allows for windows that are cut and read again, and for the stream
// and direct reads that race each other.
const readFactor = 5

// Recovery is what became of the watches after the last fault.
type Recovery struct {
	Watches []Settling
	// Within is how long each may take.
	Within time.Duration
	// BytesRead is the history that was read for them, and BytesOfHistory what reading it once takes.
	BytesRead, BytesOfHistory int64
	// Servers may each read it readFactor times. So may each of the Unshared watches,
	// whose servers have too little memory to keep anything for the next.
	Servers, Unshared int
}

// Settling is one watch's part in a recovery.
type Settling struct {
	Name string
	// Settled is whether it caught up or ended in an error, and After how long that took.
	Settled bool
	After   time.Duration
}

func checkLive(h *History, _ Truth) error {
	r := h.Recovery
	for _, watch := range r.Watches {
		if !watch.Settled {
			return fmt.Errorf("%s has neither caught up nor ended", watch.Name)
		}
		if watch.After > r.Within {
			return fmt.Errorf("%s settled only %s after the last fault", watch.Name, watch.After)
		}
	}
	if r.BytesRead > readFactor*int64(r.Servers+r.Unshared)*r.BytesOfHistory {
		return fmt.Errorf("%d servers read %d bytes for a history of %d", r.Servers, r.BytesRead, r.BytesOfHistory)
	}
	return nil
}
