package maintain

import (
	"context"
	"time"

	"github.com/spannerstore/spannerstore/internal/kv"
)

const (
	// ExpiryInterval is how often to call Reap so that objects go within two seconds.
	ExpiryInterval = 500 * time.Millisecond
	// pageSize is also the most deletes that other writes ever queue behind.
	pageSize = 500
)

// Reap deletes everything that is due. Any number of servers may run it: each
// delete names the revision that expired, so one of them wins, and a renewed
// object survives.
func Reap(ctx context.Context, store *kv.Store) error {
	for {
		rows, now, err := store.Client().Expiring(ctx, store.Now(), pageSize)
		if err != nil {
			return err
		}
		var deletes []kv.Write
		for _, row := range rows {
			// The index holds only a hint. Both these times are Spanner's.
			if row.TTL > 0 && row.Deadline() <= now {
				deletes = append(deletes, kv.Write{Key: row.Key, Expect: row.Revision, Delete: true})
			}
		}
		store.Metrics().ExpiryBacklog.Set(float64(len(deletes)))
		results, err := store.WriteAll(ctx, deletes)
		for _, result := range results {
			if result.Applied {
				store.Metrics().Expired.Inc()
			}
		}
		if err != nil || len(rows) < pageSize || len(deletes) == 0 {
			return err
		}
	}
}
