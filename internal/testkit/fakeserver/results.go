package fakeserver

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/segmentio/asm/base64"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spannerstore/spannerstore/internal/pause"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// chunkBytes is far below Spanner's megabyte, so that ordinary tests meet chunks.
const chunkBytes = 8 << 10

type (
	value  = structpb.Value
	column = spannerpb.StructType_Field
)

// position is a resume token: so many rows at a timestamp have been sent.
type position struct {
	at   revision.Timestamp
	rows int
}

func (p position) token() []byte { return fmt.Appendf(nil, "%d %d", p.at, p.rows) }

// results sends the rows of one call.
type results struct {
	server *Server
	stream grpc.ServerStreamingServer[spannerpb.PartialResultSet]
	// resumed is zero unless the client sent a token.
	resumed position
	// next is the message being filled. The first has the metadata.
	next *spannerpb.PartialResultSet
}

func (s *Server) newResults(stream grpc.ServerStreamingServer[spannerpb.PartialResultSet], token []byte) (*results, error) {
	r := &results{server: s, stream: stream, next: &spannerpb.PartialResultSet{Metadata: &spannerpb.ResultSetMetadata{}}}
	if len(token) == 0 {
		return r, nil
	}
	s.count(func(stats *Stats) { stats.ResumedStreams++ })
	_, err := fmt.Sscan(string(token), &r.resumed.at, &r.resumed.rows)
	if err != nil && s.emulating {
		// A client of the emulator makes up tokens of its own, which the emulator ignores.
		r.resumed = position{}
		return r, nil
	}
	return r, err
}

func (r *results) describe(transaction *spannerpb.Transaction, columns ...*column) {
	r.next.Metadata = &spannerpb.ResultSetMetadata{RowType: &spannerpb.StructType{Fields: columns}, Transaction: transaction}
}

func (r *results) add(row ...*value) error {
	for _, cell := range row {
		for head, rest := split(cell); rest != nil; head, rest = split(cell) {
			r.server.count(func(stats *Stats) { stats.ChunkedValues++ })
			r.next.Values, r.next.ChunkedValue, cell = append(r.next.Values, head), true, rest
			if err := r.flush(nil); err != nil {
				return err
			}
		}
		r.next.Values = append(r.next.Values, cell)
	}
	return nil
}

func (r *results) flush(token []byte) error {
	sent := r.next
	sent.ResumeToken, r.next = token, &spannerpb.PartialResultSet{}
	return r.stream.Send(sent)
}

// end sends the last part. The trailers follow a little later.
func (r *results) end(ctx context.Context) error {
	r.next.Last = true
	if err := r.flush(nil); err != nil {
		return err
	}
	if !pause.For(ctx, time.Millisecond) {
		r.server.count(func(stats *Stats) { stats.CancelledAnswers++ })
	}
	return nil
}

// split cuts a value inside its first long string, however deep in lists that is. rest is nil if there is none.
func split(whole *value) (head, rest *value) {
	if long := whole.GetStringValue(); len(long) > chunkBytes {
		return text(long[:chunkBytes]), text(long[chunkBytes:])
	}
	elements := whole.GetListValue().GetValues()
	for i, element := range elements {
		if head, rest := split(element); rest != nil {
			return list(append(elements[:i:i], head)...), list(append([]*value{rest}, elements[i+1:]...)...)
		}
	}
	return whole, nil
}

var (
	text = structpb.NewStringValue
	null = structpb.NewNullValue
)

func list(elements ...*value) *value {
	return structpb.NewListValue(&structpb.ListValue{Values: elements})
}

func number(n int64) *value { return text(strconv.FormatInt(n, 10)) }

func binary(bytes []byte) *value { return text(base64.StdEncoding.EncodeToString(bytes)) }

func timestamp(at revision.Timestamp) *value { return text(at.Time().Format(time.RFC3339Nano)) }

// The client's own encoding is trusted, and NULL gives zero.

func numberOf(cell *value) int64 {
	n, _ := strconv.ParseInt(cell.GetStringValue(), 10, 64)
	return n
}

func bytesOf(cell *value) []byte {
	if _, isNull := cell.GetKind().(*structpb.Value_NullValue); isNull {
		return nil
	}
	bytes, _ := base64.StdEncoding.DecodeString(cell.GetStringValue())
	return bytes
}

func timestampOf(cell *value) revision.Timestamp {
	at, _ := time.Parse(time.RFC3339Nano, cell.GetStringValue())
	return revision.FromTime(at)
}

func scalar(name string, code spannerpb.TypeCode) *column {
	return &column{Name: name, Type: &spannerpb.Type{Code: code}}
}

func arrayOf(name string, fields ...*column) *column {
	element := &spannerpb.Type{Code: spannerpb.TypeCode_STRUCT, StructType: &spannerpb.StructType{Fields: fields}}
	return &column{Name: name, Type: &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: element}}
}
