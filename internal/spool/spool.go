// Package spool keeps sorted data in temporary files, for work that may not fit in memory.
package spool

import (
	"bytes"
	"fmt"
	"iter"
	"os"
)

var bucketName = []byte("entries")

// Map is a sorted map. It is not safe for concurrent use. After an error only Close may be called.
type Map struct{ file *File }

// New returns an empty map in TMPDIR. Its file has no name, so nothing outlives the process.
func New() (*Map, error) {
	file, err := Create("", bucketName)
	if err != nil {
		return nil, Explain(err)
	}
	return &Map{file}, nil
}

// Put keeps value, so the caller must not modify it.
func (m *Map) Put(key string, value []byte) error {
	return Explain(m.file.Put(bucketName, []byte(key), value))
}

// Delete removes key, if it is there.
func (m *Map) Delete(key string) error {
	return Explain(m.file.delete(bucketName, []byte(key)))
}

// Has reports whether key has been put.
func (m *Map) Has(key string) bool {
	found, _ := m.file.batch.Bucket(bucketName).Cursor().Seek([]byte(key))
	return found != nil && string(found) == key
}

// Get returns the value of key, if it has been put.
func (m *Map) Get(key string) (value []byte, found bool) {
	next, value := m.file.batch.Bucket(bucketName).Cursor().Seek([]byte(key))
	if next == nil || string(next) != key {
		return nil, false
	}
	return bytes.Clone(value), true
}

// Next returns the first entry whose key is not below from.
func (m *Map) Next(from string) (key string, value []byte, found bool) {
	next, value := m.file.batch.Bucket(bucketName).Cursor().Seek([]byte(from))
	return string(next), bytes.Clone(value), next != nil
}

// All yields the entries in key order.
func (m *Map) All() iter.Seq2[string, []byte] { return m.From("") }

// From is All without the keys below start.
func (m *Map) From(start string) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		key, value, found := m.Next(start)
		for found && yield(key, value) {
			key, value, found = m.Next(key + "\x00")
		}
	}
}

// Close frees the file.
func (m *Map) Close() { m.file.Close() }

// Explain adds advice to an error from a file in TMPDIR.
func Explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot keep a temporary file in %s; set TMPDIR to a place with room: %w", os.TempDir(), err)
}
