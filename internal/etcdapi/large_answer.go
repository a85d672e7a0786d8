package etcdapi

import (
	"fmt"
	"os"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/spool"
)

// mostInMemory is the memory that one answer may take beside its last page. The rest goes to a file.
const mostInMemory = 32 << 20

// firstPages are all but the last page of an answer that must go as one message. Encoded
// messages that follow each other read as one, so each page is encoded when it comes.
type firstPages struct {
	parts        mem.BufferSlice
	memory, disk budget.Claim
	// file is nil until the tenant has no memory to spare.
	file *os.File
}

// addPage adds to the first pages of the call's answer. The call already has memory, so it must not wait for more.
func (c *call) addPage(page proto.Message) error {
	f := &c.firstPages
	if len(f.parts) == 0 {
		f.memory, f.disk = c.tenant.memory.answers.NewClaim(), c.tenant.memory.disk.NewClaim()
	}
	encoded, err := proto.Marshal(page)
	if err != nil {
		return err
	}
	size := int64(len(encoded))
	if total := f.memory.Bytes() + size; total <= mostInMemory && f.memory.TryResize(total) {
		f.parts = append(f.parts, mem.SliceBuffer(encoded))
		return nil
	}
	part := &pageOnDisk{connection: c.connection, offset: f.disk.Bytes(), size: len(encoded)}
	if !f.disk.TryResize(part.offset + size) {
		return errNoMemory
	}
	if err := f.write(encoded); err != nil {
		return fmt.Errorf("keeping a large answer in TMPDIR: %w", err)
	}
	part.file = f.file
	part.Buffer = mem.NewBuffer(new(make([]byte, trackedBytes)), onRelease(func() { part.loaded = nil }))
	f.parts = append(f.parts, part)
	return nil
}

func (f *firstPages) write(encoded []byte) (err error) {
	if f.file == nil {
		if f.file, err = spool.CreateUnlinked(""); err != nil {
			return err
		}
	}
	_, err = f.file.Write(encoded)
	return err
}

// readingRoom is the memory that sending from the file takes.
func (f *firstPages) readingRoom() int64 {
	if f.file == nil {
		return 0
	}
	return pageBytes
}

func (f *firstPages) take() (parts mem.BufferSlice) {
	parts, f.parts = f.parts, nil
	return parts
}

func (f *firstPages) close() {
	f.memory.Release()
	f.disk.Release()
	if f.file != nil {
		_ = f.file.Close() // Its contents are of no more use.
	}
}

// pageOnDisk is a page that is read from the file when gRPC comes to send it. The embedded buffer only counts references.
type pageOnDisk struct {
	mem.Buffer
	connection *connection
	file       *os.File
	offset     int64
	size       int
	loaded     []byte
}

func (p *pageOnDisk) Len() int { return p.size }

func (p *pageOnDisk) ReadOnlyData() []byte {
	if p.loaded == nil {
		p.loaded = make([]byte, p.size)
		if _, err := p.file.ReadAt(p.loaded, p.offset); err != nil {
			// gRPC takes no error here, and the page must not be sent.
			p.connection.drop(reasonMemory, err)
		}
	}
	return p.loaded
}
