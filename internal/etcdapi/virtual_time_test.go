package etcdapi_test

import _ "unsafe" // For go:linkname.

// etcd's client waits on this channel, which is never closed, for each watch stream.
// It is made outside any bubble of synctest, so virtual time would stand still.
// A nil channel means the same, and lets time pass.
//
//go:linkname neverClosed go.etcd.io/etcd/client/v3.valCtxCh
var neverClosed chan struct{}

func init() { neverClosed = nil }
