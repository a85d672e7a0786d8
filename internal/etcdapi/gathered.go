package etcdapi

import (
	"fmt"
	"os"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/spannerstore/spannerstore/internal/budget"
	"github.com/spannerstore/spannerstore/internal/spool"
)

// mostGathered is the memory that one answer may take beside its last page. The rest goes to a file.
const mostGathered = 32 << 20

// gathered is the first pages of an answer that must go as one message. Encoded
// messages that follow each other read as one, so each page is encoded when it comes.
type gathered struct {
	parts        mem.BufferSlice
	memory, disk budget.Claim
	// file is nil until the tenant has no memory to spare.
	file *os.File
}

// gather adds a page to the start of the call's answer. It never waits for memory, as it holds some.
func (c *call) gather(page proto.Message) error {
	g := &c.gathered
	if len(g.parts) == 0 {
		g.memory, g.disk = c.tenant.memory.answers.NewClaim(), c.tenant.memory.spool.NewClaim()
	}
	encoded, err := proto.Marshal(page)
	if err != nil {
		return err
	}
	size := int64(len(encoded))
	if total := g.memory.Bytes() + size; total <= mostGathered && g.memory.TryResize(total) {
		g.parts = append(g.parts, mem.SliceBuffer(encoded))
		return nil
	}
	part := &spooledPart{connection: c.connection, offset: g.disk.Bytes(), size: len(encoded)}
	if !g.disk.TryResize(part.offset + size) {
		return errNoMemory
	}
	if err := g.write(encoded); err != nil {
		return fmt.Errorf("keeping a large answer in TMPDIR: %w", err)
	}
	part.file = g.file
	part.Buffer = mem.NewBuffer(new(make([]byte, watchedBytes)), onRelease(func() { part.loaded = nil }))
	g.parts = append(g.parts, part)
	return nil
}

func (g *gathered) write(encoded []byte) (err error) {
	if g.file == nil {
		if g.file, err = spool.CreateUnlinked(""); err != nil {
			return err
		}
	}
	_, err = g.file.Write(encoded)
	return err
}

// spoolRoom is the memory that sending from the file takes.
func (g *gathered) spoolRoom() int64 {
	if g.file == nil {
		return 0
	}
	return pageBytes
}

func (g *gathered) take() (parts mem.BufferSlice) {
	parts, g.parts = g.parts, nil
	return parts
}

func (g *gathered) close() {
	g.memory.Release()
	g.disk.Release()
	if g.file != nil {
		_ = g.file.Close() // Its contents are of no more use.
	}
}

// spooledPart is a page that is read from the file when gRPC comes to send it. The embedded buffer only counts references.
type spooledPart struct {
	mem.Buffer
	connection *connection
	file       *os.File
	offset     int64
	size       int
	loaded     []byte
}

func (p *spooledPart) Len() int { return p.size }

func (p *spooledPart) ReadOnlyData() []byte {
	if p.loaded == nil {
		p.loaded = make([]byte, p.size)
		if _, err := p.file.ReadAt(p.loaded, p.offset); err != nil {
			// gRPC takes no error here, and the page must not be sent.
			p.connection.drop(reasonMemory, err)
		}
	}
	return p.loaded
}
