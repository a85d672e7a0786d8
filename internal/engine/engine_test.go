package engine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

const (
	namespaceValue = "k8s\x00\n\x0f\n\x02v1\x12\tNamespace"
	configMapValue = "k8s\x00\n\x0f\n\x02v1\x12\tConfigMap"
)

// database is a fake Spanner, and one process on it.
type database struct {
	*testing.T
	enginetest.Process
	fake   *fakespanner.Spanner
	client *fakespanner.Client
}

func simulate(t *testing.T, run func(database)) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		d := database{T: t, fake: fakespanner.New(fakespanner.Production)}.connect("first")
		require.NoError(t, maintain.PrepareToWrite(t.Context(), d.Store))
		run(d)
	})
}

// connect returns the same database through another process.
func (d database) connect(name string) database {
	d.client = d.fake.Connect(name)
	d.Process = enginetest.On(d.T, d.client)
	return d
}

func putOf(key string) table.Write {
	return table.Write{Key: key, Expect: table.AnyRevision, Value: []byte(key)}
}

func (d database) put(cluster *engine.Cluster, key string) revision.Revision {
	d.Helper()
	result, err := cluster.Write(d.Context(), putOf(key))
	require.NoError(d, err)
	return result.Revision
}

// putUnguarded writes past the records.
func (d database) putUnguarded(key, value string) {
	d.Helper()
	_, err := d.Write(d.Context(), table.Write{Key: key, Expect: table.AnyRevision, Value: []byte(value)})
	require.NoError(d, err)
}

func (d database) drop(prefix string) {
	d.Helper()
	work := d.Claim(prefix, engine.Dropping)
	for row, err := range d.Inspect(prefix).Present.All(d.Context()) {
		require.NoError(d, err)
		_, err = work.Write(d.Context(), table.Write{Key: row.Key, Expect: row.Revision, Delete: true})
		require.NoError(d, err)
	}
	require.NoError(d, work.Finish(d.Context()))
}

func (d database) open(prefix string) {
	d.Helper()
	_, err := d.Inspect(prefix).Open(d.Context())
	require.NoError(d, err)
}

// states describes the clusters as `status` lists them.
func (d database) states() (found []string) {
	d.Helper()
	listed, err := clusters.List(d.Context(), d.Inspect("/"))
	require.NoError(d, err)
	for _, cluster := range listed {
		found = append(found, fmt.Sprint(cluster.Prefix, " ", cluster.State))
	}
	return found
}

// calls returns the error of every way in which a client reaches keys, and their past.
func calls(d database, cluster *engine.Cluster, key string) map[string]error {
	ctx, keys, errs := d.Context(), table.Prefix(key), map[string]error{}
	_, errs["get"] = cluster.Get(ctx, key)
	_, _, errs["get with revision"] = cluster.GetWithRevision(ctx, key)
	_, errs["list"] = cluster.Snapshot(ctx, keys, 0)
	_, errs["watch"] = cluster.WatchFrom(ctx, keys, 0)
	_, errs["watch after"] = cluster.WatchAfter(ctx, keys, 1)
	_, errs["write"] = cluster.Write(ctx, putOf(key))
	_, errs["delete"] = cluster.Write(ctx, table.Write{Key: key, Expect: table.AnyRevision, Delete: true})
	return errs
}

func requirePastHidden(d database, cluster *engine.Cluster, keys table.Range, past revision.Revision) {
	d.Helper()
	for _, rev := range []revision.Revision{1, past} {
		_, err := cluster.Snapshot(d.Context(), keys, rev)
		require.ErrorIs(d, err, table.ErrBelowFloor)
		_, err = cluster.WatchAfter(d.Context(), keys, rev)
		require.ErrorIs(d, err, table.ErrBelowFloor)
		_, err = cluster.WatchFrom(d.Context(), keys, rev)
		require.ErrorIs(d, err, table.ErrBelowFloor)
	}
}

func TestClusterReachesNoKeyOutsideItsPrefix(t *testing.T) {
	simulate(t, func(d database) {
		for _, key := range []string{"/", "/a", "/a0", "/ab/key", table.RecordPrefix + "/a/", table.FloorKey, table.TenantFloorPrefix + "ab"} {
			for call, err := range calls(d, d.Engine.Tenant("a"), key) {
				require.ErrorIs(d, err, engine.ErrOutside, "%s of %q", call, key)
			}
		}
		require.Empty(d, d.fake.Log())
	})
}

func TestClosedRecordKeepsEveryClientAwayAtOnce(t *testing.T) {
	for record, advice := range map[string]string{
		`{"state":"importing"}`:            "`spannerstore import --abort --prefix /a/`",
		`{"state":"dropping"}`:             "`spannerstore drop --prefix /a/`",
		`{"state":"restoring"}`:            "finish it with `spannerstore restore --prefix /a/`",
		`{"state":"dropped"}`:              "`spannerstore open --prefix /a/`",
		`{"state":"moving"}`:               "only a later release",
		`{"state":"serving","access":"x"}`: "the tenant a is x",
		`{"state":"serving","began":1}`:    "the record of /a/ is damaged",
		`{"state":"serv`:                   "the record of /a/ is damaged",
		`{}`:                               "the record of /a/ is damaged",
		``:                                 "the record of /a/ is damaged",
	} {
		simulate(t, func(d database) {
			// The prefix itself, one within it, and every prefix.
			holders := []*engine.Cluster{d.Engine.Tenant("a"), d.Engine.Cluster("/a/registry/"), d.Engine.Cluster("")}
			for _, cluster := range holders {
				d.put(cluster, "/a/registry/key")
			}
			d.connect("command").putUnguarded(table.RecordPrefix+"/a/", record)
			written := len(d.fake.Log())
			for _, cluster := range holders {
				for call, err := range calls(d, cluster, "/a/registry/key") {
					require.ErrorContains(d, err, advice, "%s under %q", call, cluster.Prefix())
				}
			}
			_, err := holders[2].Snapshot(d.Context(), table.Prefix("/"), 0)
			if record == `{"state":"dropped"}` {
				require.NoError(d, err, "a dropped cluster is in nobody else's way")
			} else {
				require.ErrorContains(d, err, advice)
			}
			require.Len(d, d.fake.Log(), written)

			for call, err := range calls(d, holders[2], "/ab/key") {
				require.NoError(d, err, call)
			}
		})
	}
}

func TestNoClientSeesAnEarlierLife(t *testing.T) {
	for name, live := range map[string]func(database) revision.Revision{
		"dropped": func(d database) revision.Revision {
			defer d.open("/a/")
			defer d.drop("/a/")
			return d.put(d.Engine.Tenant("a"), "/a/registry/secret")
		},
		"aborted": func(d database) revision.Revision {
			work := d.Claim("/a/", engine.Importing)
			defer func() { require.NoError(d, work.Abort(d.Context())) }()
			return d.put(work.Cluster, "/a/registry/secret")
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(d database) {
				neighbour := d.put(d.Engine.Tenant("b"), "/b/key")
				past := live(d.connect("before"))
				for _, cluster := range []*engine.Cluster{d.Engine.Tenant("a"), d.Engine.Cluster("/a/registry/"), d.Engine.Cluster("")} {
					keys := table.Prefix("/a/registry/")
					requirePastHidden(d, cluster, keys, past)
					own := d.put(cluster, "/a/registry/new")
					requirePastHidden(d, cluster, keys, past)
					_, err := cluster.Snapshot(d.Context(), keys, own)
					require.NoError(d, err)
				}
				requirePastHidden(d, d.Engine.Cluster(""), table.Prefix("/"), past)
				require.Greater(d, d.Inspect("/a/registry/").Earliest(), past, "nor may a restore go there")
				_, err := d.Engine.Tenant("b").Snapshot(d.Context(), table.Prefix("/b/"), neighbour)
				require.NoError(d, err)
			})
		})
	}
}

func TestUndoWritesOnlyInTheLifeOfItsPlan(t *testing.T) {
	for name, interfere := range map[string]func(database){
		"dropped":  func(d database) { d.drop("/a/") },
		"reopened": func(d database) { d.drop("/a/"); d.open("/a/") },
		"restored": func(d database) {
			d.drop("/a/")
			require.NoError(d, d.Claim("/a/", engine.Restoring).Finish(d.Context()))
		},
		"imported in part": func(d database) { require.NoError(d, d.Claim("/a/part/", engine.Importing).Finish(d.Context())) },
	} {
		simulate(t, func(d database) {
			d.put(d.Engine.Cluster("/a/"), "/a/key")
			stale := d.Inspect("/a/")
			interfere(d)
			_, batch, err := stale.BeginRestore(d.Context())
			require.NoError(d, err)
			require.NoError(d, batch.Add(d.Context(), putOf("/a/part/key"), nil))
			require.ErrorContains(d, batch.Flush(d.Context()), "since the plan was made", name)
		})
	}
}

func TestServerStartsUnlessItsWholeClusterIsClosed(t *testing.T) {
	simulate(t, func(d database) {
		cluster := d.Engine.Cluster("/a/")
		d.put(cluster, "/a/key")
		work := d.Claim("/a/part/", engine.Importing)
		require.NoError(d, cluster.Enter(d.Context()))
		require.NoError(d, d.Engine.Closed(d.Context(), cluster))
		require.NoError(d, work.Abort(d.Context()))
		d.drop("/a/neighbour/")
		require.NoError(d, cluster.Enter(d.Context()))

		d.drop("/a/")
		require.ErrorContains(d, cluster.Enter(d.Context()), "has been dropped")
		require.ErrorContains(d, d.Engine.Closed(d.Context(), cluster), "has been dropped")
	})
}

func TestSupersededWorkWritesNothingEvenInMidCommit(t *testing.T) {
	// The freeze begins before the transaction's read, between that and its commit, and after both.
	outcomes := map[bool]int{}
	for delay := time.Duration(0); delay < 30*time.Millisecond; delay += time.Millisecond {
		simulate(t, func(d database) {
			first, ended := d.connect("frozen"), make(chan error)
			work := first.Claim("/a/", engine.Importing)
			go func() {
				_, err := work.Write(d.Context(), putOf("/a/late"))
				ended <- err
			}()
			time.Sleep(delay)
			first.client.Freeze(2 * time.Second)
			d.Claim("/a/", engine.Importing)
			written := d.fake.Log()
			err := <-ended
			outcomes[err == nil]++
			if err != nil {
				require.ErrorIs(d, err, engine.ErrTakenOver)
			}
			require.ErrorIs(d, work.Save(d.Context(), engine.Notes{}), engine.ErrTakenOver)
			require.ErrorIs(d, work.Finish(d.Context()), engine.ErrTakenOver)
			require.Equal(d, written, d.fake.Log())
			require.True(d, d.Busy("/a/"))
		})
	}
	require.Len(t, outcomes, 2)
}

func TestClaimFailsIfThePrefixChangedHandsSinceThePlan(t *testing.T) {
	simulate(t, func(d database) {
		planned := d.Inspect("/a/")
		require.NoError(d, d.Claim("/a/", engine.Importing).Finish(d.Context()))
		_, err := planned.Claim(d.Context(), engine.Dropping, engine.Notes{}, nil)
		require.ErrorIs(d, err, engine.ErrTakenOver)
		require.False(d, d.Busy("/a/"))
	})
}

func TestOverlappingClaimsDoNotBothStand(t *testing.T) {
	simulate(t, func(d database) {
		outer := d.Inspect("/a/")
		d.Claim("/a/b/", engine.Importing)
		_, err := outer.Claim(d.Context(), engine.Importing, engine.Notes{}, nil)
		require.ErrorContains(d, err, "an import into /a/b/ is unfinished")
		require.Equal(d, []string{"/a/b/ importing"}, d.states())
	})
}

func TestHeadsDoNotGrowWithTheClusters(t *testing.T) {
	simulate(t, func(d database) {
		bytesRead := func(read func(database) error) int64 {
			server := d.connect("server")
			require.NoError(d, read(server))
			return server.client.Traffic().Bytes["heads"]
		}
		measure := func() [2]int64 {
			return [2]int64{
				bytesRead(func(s database) error { _, err := s.Heads(d.Context()); return err }),
				bytesRead(func(s database) error {
					_, err := s.Engine.Tenant("tenant-0").Snapshot(d.Context(), table.Prefix("/tenant-0/"), 0)
					return err
				}),
			}
		}
		imports := func(from, to int) {
			for i := from; i < to; i++ {
				require.NoError(d, d.Claim(fmt.Sprintf("/tenant-%d/", i), engine.Importing).Finish(d.Context()))
				d.Claim(fmt.Sprintf("/unfinished-%d/", i), engine.Importing)
			}
		}
		imports(0, 1)
		few := measure()
		imports(1, 1000)
		for i, many := range measure() {
			require.Positive(d, few[i])
			require.Less(d, many, few[i]+revision.Lanes*50, "only the lanes may have grown")
		}
	})
}

type deafSink struct{}

func (deafSink) Publish([]table.Change, revision.Revision) {}
func (deafSink) SkipChangesUpTo(revision.Revision)         {}
func (deafSink) EndWatchesBelow(revision.Revision)         {}

func TestReplayStopsAtAFloorThatHasPassedItMeanwhile(t *testing.T) {
	for name, raise := range map[string]func(database, revision.Revision){
		"compaction": func(d database, to revision.Revision) { require.NoError(d, d.Engine.Compact(d.Context(), to)) },
		"reset":      func(d database, _ revision.Revision) { d.putUnguarded(table.ResetKey, "a test") },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(d database) {
				require.NoError(d, d.Engine.Follow(d.Context(), deafSink{}))
				cluster := d.Engine.Cluster("/a/")
				first, last := d.put(cluster, "/a/1"), d.put(cluster, "/a/2")
				watch, err := cluster.WatchAfter(d.Context(), table.Prefix("/a/"), first)
				require.NoError(d, err)
				next := func() ([]table.Change, error) {
					changes, _, err := watch.NewReplay(false).Next(d.Context(), first, last, make([]table.Change, 0, 5))
					return changes, err
				}
				changes, err := next()
				require.NoError(d, err)
				require.Len(d, changes, 1)

				raise(d, last)
				time.Sleep(time.Second)
				_, err = next()
				require.ErrorIs(d, err, table.ErrBelowFloor)
			})
		})
	}
}

func TestNewDatabaseStaysAtRevisionOneUntilAClientWrites(t *testing.T) {
	simulate(t, func(d database) {
		cluster := d.Engine.Cluster("/a/")
		require.NoError(d, cluster.Enter(d.Context()))
		require.EqualValues(d, 1, d.Inspect("/").Revision)
		d.put(cluster, "/a/key")
		require.Equal(d, []string{"/a/ serving"}, d.states())
	})
}

func TestRestoreWritesNothingIntoAnUnfinishedImport(t *testing.T) {
	simulate(t, func(d database) {
		d.Claim("/busy/", engine.Importing)
		_, batch, err := d.Inspect("/busy/").BeginRestore(d.Context())
		require.NoError(d, err)
		require.NoError(d, batch.Add(d.Context(), putOf("/busy/key"), nil))
		require.ErrorContains(d, batch.Flush(d.Context()), "an import into /busy/ is unfinished")
	})
}
