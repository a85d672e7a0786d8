// Package options puts the storage of a server built on k8s.io/apiserver in
// Cloud Spanner. It adds the --spanner-* flags beside upstream's etcd flags,
// and supplies the stores, their watch caches, health checks and the storage
// size metric.
//
//	spanner := options.New(recommended.Etcd)
//	recommended.AddFlags(flags)
//	spanner.AddFlags(flags)
//	// Parse the flags, then:
//	storage, err := spanner.Open(ctx)
//	defer storage.Close()
//	recommended.Etcd = storage.EtcdOptions()
//	err = recommended.ApplyTo(config)
//	err = storage.ApplyTo(&config.Config)
//
// Before Open, a server may set what has no flag: [Options].Hooks, and the
// ClientOptions of [Options].Config.
//
// Without --storage-backend=spanner these calls change nothing, and the server
// runs on etcd. examples/notes-apiserver is a complete server.
package options
