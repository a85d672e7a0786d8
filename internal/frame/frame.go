// Package frame reads and writes the frames in which Kubernetes 1.38 stores compressed values (KEP-6264).
//
// Upstream's package cannot be imported. It is missing from 1.37, and `go mod tidy`
// ignores build tags, so it would move every user of this module to 1.38.
// The tests of the module for 1.38 check that the two agree.
//
// A frame is the magic, an algorithm, a CRC-32C of its other bytes, and a body. A
// deflated body is the value's length as a varint, and then the DEFLATE stream.
package frame

import (
	"bytes"
	"compress/flate"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"sync"
)

// MaxPlainBytes is the largest value that is deflated, and so the most that a frame inflates to.
const MaxPlainBytes = 1472 << 10

// Magic begins every frame.
const Magic = "\x00k8s"

const (
	algorithmAt = len(Magic)
	checksumAt  = algorithmAt + 1
	bodyAt      = checksumAt + crc32.Size

	verbatim, deflated = 0, 1
)

var (
	// ErrDamaged means that the stored bytes have changed. The other errors are of frames that are intact.
	ErrDamaged   = errors.New("the compressed value fails its checksum")
	errMalformed = errors.New("the compressed value is malformed, or inflates past the limit of 1,472 KiB")
	errUnknown   = errors.New("the value is compressed with an algorithm that only a later release knows")

	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	// A deflater takes over a megabyte.
	deflaters = sync.Pool{New: func() any {
		deflater, _ := flate.NewWriter(nil, flate.BestSpeed) // Only a wrong level fails.
		return deflater
	}}
)

// Is reports whether a value is a frame. No encoding of an object starts with a zero byte.
func Is(value []byte) bool { return len(value) > 0 && value[0] == 0 }

func checksumOf(frame []byte) uint32 {
	return crc32.Update(crc32.Checksum(frame[:checksumAt], castagnoli), castagnoli, frame[bodyAt:])
}

func assemble(algorithm byte, body []byte) []byte {
	frame := append(append([]byte(Magic), algorithm, 0, 0, 0, 0), body...)
	binary.LittleEndian.PutUint32(frame[checksumAt:], checksumOf(frame))
	return frame
}

// Pack returns a frame of plain, which is deflated if that makes it shorter.
func Pack(plain []byte) []byte {
	if len(plain) > MaxPlainBytes {
		return assemble(verbatim, plain)
	}
	body := bytes.NewBuffer(binary.AppendUvarint(nil, uint64(len(plain))))
	deflater := deflaters.Get().(*flate.Writer)
	defer deflaters.Put(deflater)
	deflater.Reset(body)
	// A buffer never fails.
	_, _ = deflater.Write(plain)
	_ = deflater.Close()
	if body.Len() >= len(plain) {
		return assemble(verbatim, plain)
	}
	return assemble(deflated, body.Bytes())
}

// Unpack returns the contents of a frame, and any other value as it is.
func Unpack(value []byte) ([]byte, error) {
	switch {
	case !Is(value):
		return value, nil
	case len(value) < bodyAt || binary.LittleEndian.Uint32(value[checksumAt:]) != checksumOf(value):
		return nil, ErrDamaged
	case !bytes.HasPrefix(value, []byte(Magic)):
		return nil, errMalformed
	case value[algorithmAt] == verbatim:
		return value[bodyAt:], nil
	case value[algorithmAt] == deflated:
		return inflate(bytes.NewReader(value[bodyAt:]))
	default:
		return nil, errUnknown
	}
}

func inflate(body *bytes.Reader) ([]byte, error) {
	length, err := binary.ReadUvarint(body)
	if err != nil || length > MaxPlainBytes {
		return nil, errMalformed
	}
	plain := bytes.NewBuffer(make([]byte, 0, length+bytes.MinRead))
	_, err = plain.ReadFrom(io.LimitReader(flate.NewReader(body), int64(length)+1))
	if err != nil || uint64(plain.Len()) != length || body.Len() > 0 {
		return nil, errMalformed
	}
	return plain.Bytes(), nil
}
