package kv

import (
	"context"
	"time"
)

// resend runs read until it answers, with twice the patience each time. It is for
// reads that hold up only their caller, who may have no deadline: a watch cache
// has none. read calls busy around work of its own, which is not Spanner's silence.
func resend(ctx context.Context, patience time.Duration, read func(ctx context.Context, busy func() (done func())) error) error {
	for ; ; patience *= 2 {
		attempt, cancel := context.WithCancel(ctx)
		watchdog := time.AfterFunc(patience, cancel)
		done := func() { watchdog.Reset(patience) }
		err := read(attempt, func() func() { watchdog.Stop(); return done })
		silent := attempt.Err() != nil && ctx.Err() == nil
		watchdog.Stop()
		if cancel(); err == nil || !silent {
			return err
		}
	}
}
