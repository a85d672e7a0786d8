package cutover

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/pause"
)

const (
	// A replica reads the record every lookInterval, and every hurriedInterval during a cutover.
	lookInterval    = 200 * time.Millisecond
	hurriedInterval = 10 * time.Millisecond
	// choreInterval paces the recovery, and the writes that wait for it.
	choreInterval = 100 * time.Millisecond
	// choreTimeout keeps one call that hangs from stopping a chore for good.
	choreTimeout     = 15 * time.Second
	announceInterval = engine.ReplicaTTL / 3
	// passedInterval is how soon a write that was passed on is announced.
	passedInterval = 500 * time.Millisecond
	// alarmsInterval is how soon a replica notices a cutover into another database.
	alarmsInterval = time.Second
	// leaseReuse is longer than the minute for which an apiserver goes on using a lease.
	leaseReuse = 2 * time.Minute
)

// Replica tells a replica whether its cluster is still in etcd. Until the switch, it also lets
// cutovers know of the replica, and recovers from those that die. It is safe for concurrent use.
type Replica struct {
	database *engine.Engine
	etcd     *etcdsource.Reader
	id, name string
	prefix   string
	// earlier are the alarms of cutovers from before the replica started, whose copies have been dropped.
	earlier []uint64

	// moved is nil until the replica has seen the switch, which ends switched. It never goes back.
	moved        atomic.Pointer[engine.Moved]
	switched     context.Context
	noteSwitched context.CancelFunc
	// last is a recent look at the records.
	last atomic.Pointer[engine.Inspection]
	// refused is set when etcd refuses a write, and unannounced when passed changes.
	refused, unannounced atomic.Bool
	// closedByOthers is set while etcd has an alarm that this database knows nothing of.
	closedByOthers atomic.Bool

	stop    context.CancelFunc
	running sync.WaitGroup

	mu     sync.Mutex
	passed engine.RevisionSet
}

func newReplica(database *engine.Engine, etcd *etcdsource.Reader, found *engine.Inspection, name string) *Replica {
	r := &Replica{database: database, etcd: etcd, id: rand.Text(), name: name, prefix: found.Prefix}
	for _, record := range found.Records() {
		r.earlier = append(r.earlier, record.Moved.Alarm)
	}
	r.switched, r.noteSwitched = context.WithCancel(context.Background())
	r.last.Store(found)
	// A cutover that was given up may have left etcd closed.
	r.refused.Store(true)
	return r
}

func (r *Replica) start() {
	open, stop := context.WithCancel(context.Background())
	passing, stopPassing := context.WithCancel(open)
	r.stop = stop
	context.AfterFunc(r.switched, stopPassing)
	r.running.Go(func() { r.watchRecord(passing) })
	r.running.Go(func() { r.recoverCutovers(passing) })
	r.running.Go(func() { r.watchAlarms(passing) })
	r.running.Go(func() {
		r.keepAnnouncing(passing)
		pause.For(open, leaseReuse)
		_ = r.etcd.Close() // Reports only its own cancellation.
	})
	r.database.Log().Info("Passing calls on to etcd until its cutover", "prefix", r.prefix)
}

// Close returns once the replica's goroutines have ended. It may be called more than once.
func (r *Replica) Close() {
	r.stop()
	r.running.Wait()
}

// Etcd returns the connection to the source. It closes a while after the switch.
func (r *Replica) Etcd() *etcdsource.Reader { return r.etcd }

// Switched ends once the replica has seen the switch.
func (r *Replica) Switched() context.Context { return r.switched }

// Moved returns nil if the cluster was still in etcd at some time after the call began.
func (r *Replica) Moved(ctx context.Context) (*engine.Moved, error) {
	if moved := r.moved.Load(); moved != nil {
		return moved, nil
	}
	found, err := r.database.Inspect(ctx, r.prefix)
	if err != nil {
		return nil, err
	}
	r.last.Store(found)
	moved := found.Moved()
	if !moved.IsFrom(r.etcd.Cluster()) || slices.Contains(r.earlier, moved.Alarm) {
		return nil, nil
	}
	if r.moved.CompareAndSwap(nil, &moved) {
		r.database.Log().Info("The cluster has moved, and is now served from Spanner", "prefix", r.prefix, "lastRevisionOfEtcd", moved.Revision)
		r.noteSwitched()
	}
	return &moved, nil
}

// AwaitCutover is for a write that etcd has refused. It waits a moment, and then for as long as a cutover keeps etcd closed.
func (r *Replica) AwaitCutover(ctx context.Context) {
	r.refused.Store(true)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.switched, cancel)()
	for pause.For(ctx, choreInterval) {
		if running := Running(r.last.Load()); running == nil || running.Cutover != engine.Closing {
			return
		}
	}
}

// NoteWrite hears of each write that etcd has taken through the replica.
func (r *Replica) NoteWrite(revision int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.passed.Add(revision)
	r.unannounced.Store(true)
}

// Problem returns why no call may be passed on: etcd's keys may be out of date, if its cluster has moved to another database.
func (r *Replica) Problem() error {
	if r.closedByOthers.Load() && r.switched.Err() == nil {
		return fmt.Errorf("%w; if its cluster has moved, check this replica's --database", ErrClosedByOthers)
	}
	return nil
}

// chore runs one step of background work, and logs its failure.
func (r *Replica) chore(ctx context.Context, failure string, step func(context.Context) error) {
	limited, cancel := context.WithTimeout(ctx, choreTimeout)
	defer cancel()
	if err := step(limited); err != nil && ctx.Err() == nil {
		r.database.Log().Failure(err, failure)
	}
}

// watchRecord is how the replica learns of the switch if it gets no calls, and so ends its watches on etcd.
func (r *Replica) watchRecord(ctx context.Context) {
	for looked := time.Now(); pause.For(ctx, hurriedInterval); {
		if Running(r.last.Load()) == nil && time.Since(looked) < lookInterval {
			continue
		}
		r.chore(ctx, "The replica cannot tell whether its cluster has moved", func(ctx context.Context) error {
			_, err := r.Moved(ctx)
			return err
		})
		looked = time.Now()
	}
}

func (r *Replica) recoverCutovers(ctx context.Context) {
	recovery := Recovery{Database: r.database, Etcd: r.etcd}
	for pause.For(ctx, choreInterval) {
		r.chore(ctx, "The replica cannot open etcd again after a cutover that has stopped", func(ctx context.Context) error {
			gaveUp, err := recovery.Observe(ctx, r.last.Load())
			if gaveUp {
				r.database.Log().Info("Gave up a cutover that had stopped; the cluster stays in etcd", "prefix", r.prefix)
			}
			if err != nil || !r.refused.Swap(false) {
				return err
			}
			// A cutover's alarm can also arrive after it has been given up.
			return Reopen(ctx, r.etcd, r.last.Load())
		})
	}
}

func (r *Replica) watchAlarms(ctx context.Context) {
	for pause.For(ctx, alarmsInterval) {
		r.chore(ctx, "The replica cannot pass calls on to etcd", func(ctx context.Context) error {
			err := CheckOpen(ctx, r.database, r.etcd, r.prefix)
			if closed := errors.Is(err, ErrClosedByOthers); closed || err == nil {
				r.closedByOthers.Store(closed)
			}
			return cmp.Or(r.Problem(), err)
		})
	}
}

func (r *Replica) keepAnnouncing(ctx context.Context) {
	for announced := time.Now(); pause.For(ctx, passedInterval); {
		if r.unannounced.Swap(false) || time.Since(announced) >= announceInterval {
			r.chore(ctx, "The replica cannot announce itself, so a cutover will not know of it", r.announce)
			announced = time.Now()
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = r.database.WithdrawReplica(ctx, r.id) // The row also expires.
}

func (r *Replica) announce(ctx context.Context) error {
	r.mu.Lock()
	passed := engine.RevisionSet{First: r.passed.First, Bits: slices.Clone(r.passed.Bits)}
	r.mu.Unlock()
	return r.database.AnnounceReplica(ctx, r.id, engine.Replica{Name: r.name, Cluster: r.etcd.Cluster(), Prefix: r.prefix, Passed: passed})
}
