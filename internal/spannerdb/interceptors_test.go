package spannerdb

import (
	"context"
	"testing"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// breakingStream sends parts that are chunked or not, and then becomes unavailable.
type breakingStream struct {
	grpc.ClientStream
	chunked []bool
}

func (s *breakingStream) RecvMsg(message any) error {
	if len(s.chunked) == 0 {
		return status.Error(codes.Unavailable, "cut")
	}
	message.(*spannerpb.PartialResultSet).ChunkedValue, s.chunked = s.chunked[0], s.chunked[1:]
	return nil
}

func TestEmulatorsPartsAreReleasedAtOnceAndNeverResumedInsideAValue(t *testing.T) {
	for end, chunked := range map[codes.Code][]bool{codes.Unavailable: {true, true, false}, codes.Unknown: {false, true, true}} {
		stream, tokens := withDistinctTokens(&breakingStream{chunked: chunked}), map[string]bool{"": true}
		for range chunked {
			part := &spannerpb.PartialResultSet{}
			require.NoError(t, stream.RecvMsg(part))
			require.NotContains(t, tokens, string(part.GetResumeToken()))
			tokens[string(part.GetResumeToken())] = true
		}
		require.Equal(t, end, status.Code(stream.RecvMsg(&spannerpb.PartialResultSet{})))
	}
}

// Spanner's client tries a refused query again even if its caller has given up meanwhile.
func TestCancelledCallIsNotSent(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	sent := false
	send := func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
		sent = true
		return &breakingStream{}, nil
	}
	_, err := letAnsweredCallsEnd(ctx, nil, nil, "", send)
	require.False(t, sent)
	require.Equal(t, codes.Canceled, status.Code(err))
}
