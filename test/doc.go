// Package test tests the library as a whole, on the emulator and on a fake Spanner.
//
// The fake runs in virtual time, or behind Spanner's gRPC API. There the real client meets what the
// emulator lacks: concurrent transactions, ties, splits, chunked values, resume tokens and the
// documented error codes. Servers run on it as in production, following the stream with four
// transactions in flight.
//
//   - TestSimulation has 200 seeds, each a world of up to 10 backends and 64 partitions: tied timestamps,
//     splits, merges, a stream that stalls, lags or is refused, missing child records and old values,
//     slow and hung calls, large objects, bulk deletes, aborts, lost replies, expiring versions, restarts
//     and a wrong clock. Three quarters have direct reads on, as production does. In each, three
//     operators import, abort and drop a further cluster at once, with commands that freeze. Every
//     tenth goes through gRPC, with silent connections and lost sessions.
//   - TestScenarios runs the scripts in testdata/scenarios, with one hazard each.
//   - TestFaults has three backends behind proxies: commit replies lost in three ways, aborts, delay,
//     cut streams, partition churn and an outage of 30 s.
//   - stream_test.go has direct reads off or counted, so that neither source hides a fault in the other.
//   - replay_test.go has crowds of resuming watches, commits of any size, and unread watches.
//   - production_test.go and outage_test.go have silent connections, lost sessions, a disabled key, a
//     database created again, 1,000 partitions, and what an outage logs and counts.
//   - pitfalls_test.go has faults that other replacements for etcd have shipped.
//
// The checkers are in internal/testkit/checker, and each has a test with a history that it must
// reject. The one for liveness asks that every watch has caught up or ended 20 virtual seconds after
// the last fault, and that no server has read more than five times the history. Where a world cuts
// their memory to a few KiB, each of its three roaming watches may read as much again.
//
// A failed simulation prints the command that replays its seed. The seed fixes the world, the faults
// and the clients' choices, but not Go's order among goroutines that are ready at the same virtual
// instant. So add -count if a failure does not recur at once.
package test
