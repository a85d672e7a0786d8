// Package spool is a sorted map in a temporary file, for work that may not fit in memory.
package spool

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"os"

	bolt "go.etcd.io/bbolt"
)

const (
	// batchBytes bounds what is held in memory before it goes to the file.
	batchBytes = 4 << 20
	// entryOverhead is the page that even a small entry dirties.
	entryOverhead = 4 << 10
)

var bucketName = []byte("entries")

// Map is not safe for concurrent use.
type Map struct {
	db *bolt.DB
	// batch is always open, and unwritten is the memory that it holds.
	batch     *bolt.Tx
	entries   *bolt.Bucket
	unwritten int
}

// New returns an empty map in $TMPDIR. Its file has no name, so nothing outlives the process.
func New() (*Map, error) {
	file, err := os.CreateTemp("", "spannerstore-spool-")
	if err != nil {
		return nil, explain(err)
	}
	db, err := bolt.Open(file.Name(), 0o600, &bolt.Options{NoSync: true, NoGrowSync: true, NoFreelistSync: true})
	if err := errors.Join(err, file.Close(), os.Remove(file.Name())); err != nil {
		return nil, explain(err)
	}
	m := &Map{db: db}
	if err := m.begin(); err != nil {
		return nil, explain(errors.Join(err, db.Close()))
	}
	return m, nil
}

func (m *Map) begin() (err error) {
	if m.batch, err = m.db.Begin(true); err == nil {
		m.entries, err = m.batch.CreateBucketIfNotExists(bucketName)
	}
	return err
}

// Put keeps value, so the caller must not modify it. After an error only Close may be called.
func (m *Map) Put(key string, value []byte) error {
	if err := m.entries.Put([]byte(key), value); err != nil {
		return explain(err)
	}
	if m.unwritten += entryOverhead + len(key) + len(value); m.unwritten < batchBytes {
		return nil
	}
	m.unwritten = 0
	if err := m.batch.Commit(); err != nil {
		return explain(err)
	}
	return explain(m.begin())
}

// Has reports whether key has been put.
func (m *Map) Has(key string) bool {
	found, _ := m.entries.Cursor().Seek([]byte(key))
	return found != nil && string(found) == key
}

// Next returns the first entry whose key is not below from.
func (m *Map) Next(from string) (key string, value []byte, found bool) {
	next, value := m.entries.Cursor().Seek([]byte(from))
	return string(next), bytes.Clone(value), next != nil
}

// All yields the entries in key order.
func (m *Map) All() iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		key, value, found := m.Next("")
		for found && yield(key, value) {
			key, value, found = m.Next(key + "\x00")
		}
	}
}

// Close frees the file. Its contents are of no more use, so no error matters.
func (m *Map) Close() {
	if m.batch != nil {
		_ = m.batch.Rollback()
	}
	_ = m.db.Close()
}

func explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot keep a temporary file in %s; set TMPDIR to a place with room: %w", os.TempDir(), err)
}
