package transfer

import (
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"time"
)

const seriesTime = "20060102T150405.000Z"

// Series is the exports of the same keys in one directory, each named for its time.
type Series struct {
	directory string
	// stem differs between any two series, so that none deletes another's files.
	stem string
}

// NewSeries takes the database's full name, and text that says which of its keys are exported, and how.
func NewSeries(directory, database, what string) Series {
	sum := sha256.Sum256([]byte(database + "\n" + what))
	return Series{directory, fmt.Sprintf("%s-%x-", path.Base(database), sum[:4])}
}

// Path returns that of the export which begins at a time, without its extension.
func (s Series) Path(at time.Time) string {
	return filepath.Join(s.directory, s.stem+at.UTC().Format(seriesTime))
}

// TrimFailed deletes what failed runs have left before the one with a path, so that they do not fill the disk.
func (s Series) TrimFailed(latest string) error {
	_, err := s.Trim(math.MaxInt, latest)
	return err
}

// Trim keeps the newest complete exports, and deletes the others. It takes the path of the one that has just been
// written, and deletes nothing that began later. What failed runs have left goes too.
func (s Series) Trim(keep int, written string) (deleted []string, _ error) {
	entries, err := os.ReadDir(s.directory)
	if err != nil {
		return nil, err
	}
	member := regexp.MustCompile(`^\.?` + regexp.QuoteMeta(s.stem) + `(\d{8}T\d{6}\.\d{3}Z)(\.db|\.db\.gz)?(\.partial-\d+)?$`)
	latest := member.FindStringSubmatch(filepath.Base(written))[1]
	for _, entry := range slices.Backward(entries) {
		parts := member.FindStringSubmatch(entry.Name())
		if parts == nil || parts[1] > latest {
			continue
		}
		found := filepath.Join(s.directory, entry.Name())
		complete := parts[3] == ""
		if entry.IsDir() {
			contents, err := ReadDirectory(found)
			if err != nil {
				// It may be good, and only unreadable for now. A run that died at its start has left it empty, which this removes.
				_ = os.Remove(found)
				continue
			}
			complete = !contents.unfinished
		}
		if complete && keep > 0 || found == written {
			keep--
			continue
		}
		if err := os.RemoveAll(found); err != nil {
			return deleted, err
		}
		deleted = append(deleted, found)
	}
	return deleted, nil
}
