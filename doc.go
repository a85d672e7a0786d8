// Package spannerstore keeps the state of a Kubernetes API server in Cloud Spanner
// instead of etcd.
//
// # Getting started
//
// [Open] one [Backend] for each database, and call [Backend.Create] wherever the
// server would call the storage factory of k8s.io/apiserver. The stores implement
// storage.Interface, and store the same keys and bytes as etcd would. Close the
// backend after the server has stopped.
//
// Most servers need not call this package. Package
// [github.com/spannerstore/spannerstore/options] adds flags, watch caches and health
// checks to a server built on k8s.io/apiserver, and package
// [github.com/spannerstore/spannerstore/spannertest] runs tests on the emulator.
//
// The database must have the GoogleSQL dialect and the schema, which
// `spannerstore init` or [Config].CreateSchema makes. `spannerstore check` tests an
// instance against what this package assumes of it. The package has been tested on
// the emulator and on a simulation, and not on production Spanner.
//
// # Guarantees
//
// These apply across all the processes that share a database. They need no leader,
// and no agreement between their clocks.
//
//   - Reads and writes are linearizable. An acknowledged write is never lost.
//   - Each change has its own resource version, and they rise in commit order. They
//     are not consecutive, and exceed 2^53, so a float64 cannot represent one.
//   - A watch gets every change after its resource version, once and in order, or
//     ends in an error. It can resume from any event or bookmark, in any process.
//   - No event at or below a bookmark follows it.
//   - A list at a resource version equals the replay of the events up to it.
//   - A slow watcher delays nobody, and a frozen process delays no other.
//
// # Errors
//
// A store's errors are those that k8s.io/apiserver expects of etcd, so test them with
// its storage.IsNotFound, storage.IsExist and the like. These are API statuses:
//
//   - 400 for a key longer than [MaxKeyBytes].
//   - 410 for a resource version that has been compacted, or whose history Spanner no
//     longer has. List again.
//   - 413 for an object larger than [MaxValueBytes]. As on etcd, the API server first
//     tries again without managedFields.
//   - 429 for a write refused because too many are waiting. It was not applied.
//   - 504 for a resource version that lies in the future.
//
// Use [errors.Is] to find [ErrUnknownOutcome], [ErrClosed] and [ErrUnusableSchema].
// A write that fails with ErrUnknownOutcome, or because its context ended, was applied
// once or not at all. Read the key to learn which.
//
// # Limits
//
// Twenty processes can follow a database's change stream. Any more read each commit
// directly, which costs more and changes no guarantee. History lasts until it is
// compacted, and at most as long as Spanner keeps versions: an hour, by default.
//
// # Hooks
//
// A server that keeps many clusters in one cache can learn each object's storage key
// through [Hooks].
package spannerstore
