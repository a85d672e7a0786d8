// Package spannerstore keeps the state of a Kubernetes API server in Cloud Spanner
// instead of etcd.
//
// [Open] one [Backend] for each database, and call [Backend.Create] wherever the
// server would call the storage factory of k8s.io/apiserver. The stores implement
// storage.Interface, and hold the same keys and bytes as etcd would. Package
// options adds flags, the watch cache and health checks.
//
// A key may have up to [MaxKeyBytes] bytes, and a stored object [MaxValueBytes].
// Up to ten processes may serve one database.
package spannerstore
