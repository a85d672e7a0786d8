package etcdfile

import (
	"archive/zip"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
)

// startBytes is how much of each layer is looked at before anything is written.
const startBytes = 1 << 20

// readStart ignores a failure after the header, since a start that was packed is cut off anywhere.
func readStart(stream io.Reader) ([]byte, error) {
	start, err := io.ReadAll(io.LimitReader(stream, startBytes))
	if err != nil && len(start) < headerSize {
		return nil, damaged(err)
	}
	return start, nil
}

// statedSize looks through the layers of a file's start, and returns the size that the snapshot in them gives itself.
func statedSize(start []byte, layers int) (uint64, error) {
	var inner io.Reader
	var err error
	switch {
	case boltSignature.matches(start):
		return boltSize(start)
	case layers > 0 && gzipSignature.matches(start):
		if inner, err = gzip.NewReader(bytes.NewReader(start)); err != nil {
			return 0, damaged(err)
		}
	case layers > 0 && zipSignature.matches(start):
		if inner, err = firstZipMember(start); err != nil {
			return 0, err
		}
	case layers < mostLayers:
		return 0, fmt.Errorf("once unpacked, %w", notASnapshot(start))
	default:
		return 0, notASnapshot(start)
	}
	innerStart, err := readStart(inner)
	if err != nil {
		return 0, err
	}
	size, err := statedSize(innerStart, layers-1)
	if err != nil && zipSignature.matches(start) {
		return 0, fmt.Errorf("of the zip archive's first file: %w", err)
	}
	return size, err
}

// boltMeta begins each of a bbolt file's first two pages. bbolt can read it only from a whole file.
type boltMeta struct {
	_        [24]byte
	PageSize uint32
	_        [28]byte
	Pages    uint64
	_        [8]byte
	Checksum uint64
}

// boltSize takes the larger of the two pages' sizes. As in bbolt, one of them may be damaged.
func boltSize(start []byte) (uint64, error) {
	var size uint64
	page := start
	for range 2 {
		var meta boltMeta
		length, err := binary.Decode(page, binary.LittleEndian, &meta)
		if err != nil {
			break
		}
		hash := fnv.New64a()
		hash.Write(page[boltSignature.offset : length-hash.Size()])
		if hash.Sum64() == meta.Checksum {
			size = max(size, meta.Pages*uint64(meta.PageSize))
		}
		page = page[min(int(meta.PageSize), len(page)):]
	}
	if size == 0 {
		return 0, damaged(errors.New("its first pages are not valid"))
	}
	return size, nil
}

// zipHeader comes before each member's name. Package zip reads only the list at an archive's end.
type zipHeader struct {
	_                     [8]byte
	Method                uint16
	_                     [16]byte
	NameBytes, ExtraBytes uint16
}

// firstZipMember passes over the members that cannot be the snapshot.
func firstZipMember(start []byte) (io.Reader, error) {
	for {
		var header zipHeader
		offset := bytes.Index(start, []byte(zipSignature.magic))
		if offset < 0 {
			return nil, errors.New("it is a zip archive with no file at its start; unzip it, and import the snapshot")
		}
		length, err := binary.Decode(start[offset:], binary.LittleEndian, &header)
		start = start[offset+length:]
		dataOffset := int(header.NameBytes) + int(header.ExtraBytes)
		if err != nil || len(start) < dataOffset {
			return nil, damaged(io.ErrUnexpectedEOF)
		}
		name := string(start[:header.NameBytes])
		start = start[dataOffset:]
		switch {
		case !mayBeSnapshot(name):
		case header.Method == zip.Store:
			return bytes.NewReader(start), nil
		case header.Method == zip.Deflate:
			return flate.NewReader(bytes.NewReader(start)), nil
		default:
			return nil, errors.New("it is a zip archive with an unusual compression; unzip it, and import the snapshot")
		}
	}
}
