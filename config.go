package spannerstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/api/option"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// MaxKeyBytes is the longest storage key, prefix included.
	MaxKeyBytes = table.MaxKeyBytes
	// MaxValueBytes is the largest object, as encoded and encrypted.
	MaxValueBytes = table.MaxValueBytes

	// EtcdMaxObjectBytes is the default of etcd's --max-request-bytes.
	EtcdMaxObjectBytes = table.EtcdMaxRequestBytes

	// DefaultHistoryBytes is the default of Config.HistoryBytes.
	DefaultHistoryBytes = 128 << 20
	// DefaultProgressInterval is the default of Config.ProgressInterval.
	DefaultProgressInterval = 5 * time.Second
)

// PollerMode says how a backend reads the change stream.
type PollerMode string

const (
	// PollerAuto is PollerWindow on the emulator, and PollerFollow elsewhere.
	PollerAuto PollerMode = "auto"
	// PollerFollow keeps a query open on every partition.
	PollerFollow PollerMode = "follow"
	// PollerWindow keeps no query open. It reads other servers' commits directly,
	// and sweeps the stream every few seconds for writes made with SQL. It suits
	// the emulator, where an open query costs more the longer history is.
	PollerWindow PollerMode = "window"
)

// Config configures a Backend. Only Database is required.
type Config struct {
	// Database is projects/PROJECT/instances/INSTANCE/databases/DATABASE.
	Database string
	// CreateSchema creates whatever is missing of the schema, and on the emulator
	// the instance and the database too.
	CreateSchema bool
	// Connection chooses another endpoint than Google's global one.
	Connection Connection
	// ClientOptions go to the Spanner clients. Without any, they use Application
	// Default Credentials, or the emulator if SPANNER_EMULATOR_HOST is set.
	ClientOptions []option.ClientOption
	// Poller is PollerAuto if empty.
	Poller PollerMode
	// CompactionInterval is how often the compaction floor advances. With zero,
	// history lasts as long as Spanner keeps versions.
	CompactionInterval time.Duration
	// HistoryBytes caps the recent changes kept in memory for watchers that lag.
	// While none lags, a sixteenth of it is used. Older changes come from Spanner.
	HistoryBytes int64
	// ProgressInterval is how often watches that ask for progress get a bookmark.
	ProgressInterval time.Duration
	// MaxObjectBytes lowers the limit of MaxValueBytes, and counts as etcd counts an
	// update. With EtcdMaxObjectBytes, the stores take only what an etcd with default flags would.
	MaxObjectBytes int64
}

// Connection says how to reach Spanner. Its zero value is Google's global
// endpoint, or the emulator if SPANNER_EMULATOR_HOST is set.
type Connection struct {
	// Endpoint is the HOST or HOST:PORT of a regional or private endpoint, or of
	// Spanner Omni. The default port is 443, and 15000 for Omni.
	Endpoint string
	// Omni says that Endpoint is Spanner Omni, which is sent no Google credentials.
	// The fields below need it. This library has never been run against Omni itself.
	Omni bool
	// PlainText turns TLS off.
	PlainText bool
	// CAFile is the PEM file of the authority that signed the server's certificate.
	// Without it, the system's roots are trusted.
	CAFile string
	// CertFile and KeyFile are the PEM files of a client certificate.
	CertFile, KeyFile string
}

func (c *Config) complete() error {
	c.Poller = cmp.Or(c.Poller, PollerAuto)
	c.HistoryBytes = cmp.Or(c.HistoryBytes, DefaultHistoryBytes)
	c.ProgressInterval = cmp.Or(c.ProgressInterval, DefaultProgressInterval)
	switch c.Poller {
	case PollerFollow, PollerWindow:
	case PollerAuto:
		c.Poller = PollerFollow
		if spannerdb.Connection(c.Connection).Emulated() {
			c.Poller = PollerWindow
		}
	default:
		return fmt.Errorf("unknown poller mode %q: use %s, %s or %s", c.Poller, PollerAuto, PollerFollow, PollerWindow)
	}
	if c.CompactionInterval < 0 || c.HistoryBytes < 0 || c.ProgressInterval < 0 {
		return errors.New("the compaction interval, history size and progress interval must not be negative")
	}
	if c.MaxObjectBytes < 0 || c.MaxObjectBytes > MaxValueBytes {
		return fmt.Errorf("the limit of an object's size can only be lowered from %d bytes", MaxValueBytes)
	}
	return spannerdb.Connection(c.Connection).Validate()
}

// Hooks let a server that keeps many clusters in one cache learn which key each
// object came from. All are optional, and may run concurrently. The first two get the whole
// storage key, prefix included. Get and the writes call none, since their callers
// know the key. A list or a watch waits for its hook, so keep them quick.
type Hooks struct {
	// WrapWatchObject replaces the object of each ADDED, MODIFIED and DELETED
	// event, initial ones too, after the watch's predicate has seen it. Upstream's
	// watch cache accepts only a replacement of the same type.
	WrapWatchObject func(object runtime.Object, key string) runtime.Object
	// ListItemDecoded hears of each item that a list decodes, before the predicate
	// does, and may change it. ctx is the list's.
	ListItemDecoded func(ctx context.Context, object runtime.Object, key string, revision int64)
	// ReverseKey is the storage.ReverseKeyFunc of Kubernetes 1.38, whose key lacks the
	// prefix. With it, a watch that wants no previous values decodes none. Without it,
	// such a watch gets deleted objects whole. Package options sets it, unless
	// WrapWatchObject is set.
	ReverseKey func(key string) (name, namespace string, err error)
}
