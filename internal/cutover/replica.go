package cutover

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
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
	// mostAnnouncements keeps the replica's row small. An apiserver has up to three.
	mostAnnouncements = 300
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

	stop    context.CancelFunc
	running sync.WaitGroup

	mu     sync.Mutex
	passed map[string]int64
}

func newReplica(database *engine.Engine, etcd *etcdsource.Reader, found *engine.Inspection, name string) *Replica {
	r := &Replica{database: database, etcd: etcd, id: rand.Text(), name: name, prefix: found.Prefix, passed: map[string]int64{}}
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
	if moved.Alarm == 0 || moved.Cluster != r.etcd.Cluster() || slices.Contains(r.earlier, moved.Alarm) {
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

// NotePut hears of each put that etcd has taken through the replica.
func (r *Replica) NotePut(key string, revision int64) {
	relative, within := strings.CutPrefix(key, r.prefix)
	if !within || !kubekeys.AnnouncesApiserver(key) && !kubekeys.IsApiserverIdentity(relative) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.passed[key] = max(r.passed[key], revision)
	if len(r.passed) > mostAnnouncements {
		oldest := slices.Min(slices.Collect(maps.Values(r.passed)))
		maps.DeleteFunc(r.passed, func(_ string, at int64) bool { return at == oldest })
	}
	r.unannounced.Store(true)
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

func (r *Replica) keepAnnouncing(ctx context.Context) {
	for announced := time.Now(); pause.For(ctx, choreInterval); {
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
	passed := maps.Clone(r.passed)
	r.mu.Unlock()
	return r.database.AnnounceReplica(ctx, r.id, engine.Replica{Name: r.name, Cluster: r.etcd.Cluster(), Prefix: r.prefix, Passed: passed})
}
