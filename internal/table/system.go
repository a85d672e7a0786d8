package table

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spannerstore/spannerstore/internal/revision"
)

// System rows share the objects' table, so that one read fetches a lane and the
// rows that a commit checks. Their keys and values are part of the stored format.
const (
	// OriginKey stores the database's name. Its revision is where history starts.
	OriginKey = "\x00origin"
	// FloorKey stores the compaction floor, in decimal.
	FloorKey = "\x00floor"
	// ResetKey stores the reason for the last reset. Its revision is a floor too,
	// and every watch that started below it ends.
	ResetKey = "\x00reset"
	// PulseKey is rewritten to move the current revision without changing an object.
	PulseKey = "\x00pulse"

	lanePrefix = "\x00lane/"
)

var (
	// System is the range of the system rows.
	System = Range{Start: "\x00", End: "\x01"}
	// LaneRows is the range of the lanes.
	LaneRows = Prefix(lanePrefix)
)

// LaneKey returns the key of a lane's row. The row's value is the lane's sequence
// number in decimal, and its revision is that of its last commit's last change.
func LaneKey(lane int) string { return fmt.Sprintf("%s%02d", lanePrefix, lane) }

// LaneOf returns the lane whose row has key.
func LaneOf(key string) (lane int, ok bool) {
	digits, ok := strings.CutPrefix(key, lanePrefix)
	if !ok || len(digits) != 2 {
		return 0, false
	}
	number, err := strconv.ParseUint(digits, 10, 8)
	return int(number), err == nil && number < revision.Lanes
}

// EncodeNumber gives the value of a lane row or of the floor.
func EncodeNumber(n int64) []byte { return strconv.AppendInt(nil, n, 10) }

// DecodeNumber reverses EncodeNumber. A value that was damaged by hand counts as
// a missing row, which the next commit replaces.
func DecodeNumber(value []byte) int64 {
	n, err := strconv.ParseInt(string(value), 10, 64)
	if err != nil || n < 0 {
		return 0
	}
	return n
}

// EncodeManifest lists a commit's keys in slot order, each after its length as a varint.
func EncodeManifest(keys []string) []byte {
	var manifest []byte
	for _, key := range keys {
		manifest = append(binary.AppendUvarint(manifest, uint64(len(key))), key...)
	}
	return manifest
}

// ErrBadLane means that a lane row was not written by this library.
var ErrBadLane = errors.New("a lane's row is damaged")

// DecodeManifest reverses EncodeManifest.
func DecodeManifest(manifest []byte) ([]string, error) {
	var keys []string
	for len(manifest) > 0 {
		length, width := binary.Uvarint(manifest)
		if width <= 0 || length > uint64(len(manifest)-width) {
			return nil, ErrBadLane
		}
		end := width + int(length)
		keys = append(keys, string(manifest[width:end]))
		manifest = manifest[end:]
	}
	if len(keys) == 0 || len(keys) > revision.Slots {
		return nil, ErrBadLane
	}
	return keys, nil
}
