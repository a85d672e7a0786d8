package engine

import (
	"context"
	"encoding/json"
	"time"

	"github.com/spannerstore/spannerstore/internal/table"
)

// ReplicaTTL is how long a replica counts as running after it last announced itself.
const ReplicaTTL = 15 * time.Second

// Replica is what a replica that passes calls on to an etcd says of itself. Its JSON is part of the stored format.
type Replica struct {
	Name string `json:"name"`
	// Cluster is etcd's ID, and Prefix that of the cluster whose cutover the replica waits for.
	Cluster uint64 `json:"cluster,string"`
	Prefix  string `json:"prefix"`
	// Passed has the revisions of the latest writes that it has passed on.
	Passed RevisionSet `json:"passed"`
}

// AnnounceReplica stores a replica's row under an ID that no other process has.
func (e *Engine) AnnounceReplica(ctx context.Context, id string, replica Replica) error {
	value, _ := json.Marshal(replica) // It has only numbers, text and bytes.
	_, err := e.write(ctx, table.Write{Key: table.ReplicaPrefix + id, Expect: table.AnyRevision, Value: value, TTL: ReplicaTTL})
	return err
}

// WithdrawReplica deletes the row that AnnounceReplica stored.
func (e *Engine) WithdrawReplica(ctx context.Context, id string) error {
	_, err := e.write(ctx, table.Write{Key: table.ReplicaPrefix + id, Expect: table.AnyRevision, Delete: true})
	return err
}

// Replicas returns those that pass calls on to an etcd for some of the keys under a prefix.
func (e *Engine) Replicas(ctx context.Context, prefix string) (replicas []Replica, err error) {
	rows := table.Prefix(table.ReplicaPrefix)
	heads, err := e.store.Heads(ctx, rows)
	if err != nil {
		return nil, err
	}
	for _, row := range heads.Rows {
		var replica Replica
		running := rows.Contains(row.Key) && row.Deadline() > heads.ReadAt && json.Unmarshal(row.Value, &replica) == nil
		if running && table.Prefix(replica.Prefix).Overlaps(table.Prefix(prefix)) {
			replicas = append(replicas, replica)
		}
	}
	return replicas, nil
}
