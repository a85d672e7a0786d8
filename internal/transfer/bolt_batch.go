package transfer

import (
	"errors"
	"os"

	bolt "go.etcd.io/bbolt"
)

// A bbolt transaction keeps every page that it changes on the heap, and a write
// in the middle of a bucket changes a page of its own. These bound both.
const (
	batchWrites = 1000
	batchBytes  = 4 << 20
)

// createUnlinked returns a private file with no name, so that not even a killed
// process leaves it behind. An empty directory means TMPDIR.
func createUnlinked(directory string) (*os.File, error) {
	file, err := os.CreateTemp(directory, ".spannerstore-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// openScratch makes a database of an empty file, and takes ownership of the
// file. Nothing is synced: a crash only loses work that is then done again.
func openScratch(file *os.File) (*bolt.DB, error) {
	return bolt.Open(file.Name(), 0, &bolt.Options{
		OpenFile:     func(string, int, os.FileMode) (*os.File, error) { return file, nil },
		NoSync:       true,
		NoGrowSync:   true,
		FreelistType: bolt.FreelistMapType,
	})
}

// boltBatch spreads any number of writes over transactions of bounded size.
type boltBatch struct {
	db     *bolt.DB
	tx     *bolt.Tx // nil between transactions
	writes int
	bytes  int
}

func newBoltBatch(db *bolt.DB) *boltBatch { return &boltBatch{db: db} }

// bucket returns the named bucket, created if need be, for one more write.
func (b *boltBatch) bucket(name []byte) (*bolt.Bucket, error) {
	if b.writes >= batchWrites || b.bytes >= batchBytes {
		if err := b.commit(); err != nil {
			return nil, err
		}
	}
	if b.tx == nil {
		tx, err := b.db.Begin(true)
		if err != nil {
			return nil, err
		}
		b.tx = tx
	}
	b.writes++
	return b.tx.CreateBucketIfNotExists(name)
}

// put keeps value, uncopied, until the next commit.
func (b *boltBatch) put(bucketName, key, value []byte) error {
	bucket, err := b.bucket(bucketName)
	if err != nil {
		return err
	}
	b.bytes += len(key) + len(value)
	return bucket.Put(key, value)
}

func (b *boltBatch) delete(bucketName, key []byte) error {
	bucket, err := b.bucket(bucketName)
	if err != nil {
		return err
	}
	return bucket.Delete(key)
}

func (b *boltBatch) commit() error {
	tx := b.tx
	*b = boltBatch{db: b.db}
	if tx == nil {
		return nil
	}
	return tx.Commit()
}

// discard drops what is not committed, without which the database cannot close.
func (b *boltBatch) discard() {
	if b.tx != nil {
		_ = b.tx.Rollback() // Fails only if the transaction has ended already.
		b.tx = nil
	}
}
