package spool

import (
	"errors"
	"io"
	"os"

	bolt "go.etcd.io/bbolt"
)

const (
	// batchBytes bounds what is kept in memory before it goes to the file.
	batchBytes = 4 << 20
	// entryOverhead is the page that even a small write dirties.
	entryOverhead = 4 << 10
)

// CreateUnlinked returns a private file with no name, so that not even a killed
// process leaves it behind. An empty directory means TMPDIR.
func CreateUnlinked(directory string) (*os.File, error) {
	file, err := os.CreateTemp(directory, ".spannerstore-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// File is a bbolt database in an unlinked file, which takes any number of writes in
// bounded memory. It is not safe for concurrent use. After an error only Close may be called.
type File struct {
	file *os.File
	db   *bolt.DB
	// batch is always open, and unwritten is the memory that it uses.
	batch     *bolt.Tx
	unwritten int
}

// Create returns a database of empty buckets. An empty directory means TMPDIR.
func Create(directory string, buckets ...[]byte) (*File, error) {
	file, err := CreateUnlinked(directory)
	if err != nil {
		return nil, err
	}
	db, err := bolt.Open(file.Name(), 0, &bolt.Options{
		OpenFile:     func(string, int, os.FileMode) (*os.File, error) { return file, nil },
		NoSync:       true,
		NoGrowSync:   true,
		FreelistType: bolt.FreelistMapType,
	})
	if err != nil {
		return nil, err
	}
	batch, err := db.Begin(true)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	f := &File{file: file, db: db, batch: batch}
	for _, bucket := range buckets {
		if _, err := batch.CreateBucket(bucket); err != nil {
			f.Close()
			return nil, err
		}
	}
	return f, nil
}

// Put keeps value, so the caller must not modify it.
func (f *File) Put(bucket, key, value []byte) error {
	if err := f.batch.Bucket(bucket).Put(key, value); err != nil {
		return err
	}
	return f.wrote(len(key) + len(value))
}

func (f *File) delete(bucket, key []byte) error {
	if err := f.batch.Bucket(bucket).Delete(key); err != nil {
		return err
	}
	return f.wrote(len(key))
}

func (f *File) wrote(size int) error {
	f.unwritten += entryOverhead + size
	if f.unwritten < batchBytes {
		return nil
	}
	return f.flush()
}

func (f *File) flush() error {
	if err := f.batch.Commit(); err != nil {
		return err
	}
	next, err := f.db.Begin(true)
	if err != nil {
		return err
	}
	f.batch, f.unwritten = next, 0
	return nil
}

// WriteTo copies the database to out. It must be the last call before Close.
func (f *File) WriteTo(out io.Writer) (int64, error) {
	if err := f.flush(); err != nil {
		return 0, err
	}
	// The file can be longer than its pages, or end before those that are free.
	if err := f.file.Truncate(f.batch.Size()); err != nil {
		return 0, err
	}
	return io.Copy(out, io.NewSectionReader(f.file, 0, f.batch.Size()))
}

// Close frees the file. Its contents are of no more use, so no error matters.
func (f *File) Close() {
	_ = f.batch.Rollback()
	_ = f.db.Close()
}
