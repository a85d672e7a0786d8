package kubernetes138

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/compression"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"

	"github.com/spannerstore/spannerstore/internal/frame"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
)

var deflating = compression.Rule{Algorithm: compression.AlgorithmDeflate, MinSize: 1 << 10}

func TestFramesAreUpstreams(t *testing.T) {
	upstream := compression.WithCompression(identity.NewEncryptCheckTransformer(), compression.Rule{Algorithm: compression.AlgorithmDeflate}, pods.Resource)
	noise := make([]byte, 5000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	text := func(size int) []byte { return []byte(strings.Repeat("x", size)) }
	for _, plain := range [][]byte{text(1), text(200), noise, {0, 1}, text(frame.MaxPlainBytes), make([]byte, frame.MaxPlainBytes+1)} {
		theirs, err := upstream.TransformToStorage(t.Context(), plain, value.DefaultContext("key"))
		require.NoError(t, err)
		require.Equal(t, theirs, frame.Pack(plain))

		for at := range min(len(theirs), 16) {
			damaged := slices.Clone(theirs)
			damaged[at] ^= 1
			want, _, theirErr := upstream.TransformFromStorage(t.Context(), damaged, value.DefaultContext("key"))
			got, err := frame.Unpack(damaged)
			require.Equal(t, want, got)
			require.Equal(t, value.IsDataCorruption(theirErr), errors.Is(err, frame.ErrDamaged))
		}
	}
	tooLarge, err := upstream.TransformToStorage(t.Context(), text(frame.MaxPlainBytes+1), value.DefaultContext("key"))
	require.NoError(t, err)
	require.False(t, frame.Is(tooLarge))
}

// lastWritten is encryption that changes nothing, and shows what it was given.
type lastWritten struct {
	value.Transformer
	bytes []byte
}

func (l *lastWritten) TransformToStorage(ctx context.Context, plain []byte, authenticated value.Context) ([]byte, error) {
	l.bytes = plain
	return l.Transformer.TransformToStorage(ctx, plain, authenticated)
}

func TestRuleCompressesBeforeEncryptionAndCanBeTurnedOnAndOff(t *testing.T) {
	backend, encryption := openBackend(t), &lastWritten{Transformer: identity.NewEncryptCheckTransformer()}
	storeWith := func(rule compression.Rule) storage.Interface {
		config := (&storagebackend.Config{Prefix: prefix, Codec: pods.Codec, Transformer: encryption}).ForResource(pods.Resource)
		config.CompressionRule = rule
		s, destroy, err := backend.Create(*config, pods.New, pods.NewList, "/pods/")
		require.NoError(t, err)
		t.Cleanup(destroy)
		return s
	}
	on, off, payload := storeWith(deflating), storeWith(compression.Rule{}), strings.Repeat("x", 5000)
	pods.Create(t, on, "small", "")
	require.False(t, frame.Is(encryption.bytes))

	last := pods.Create(t, off, "large", payload)
	// An update that changes nothing rewrites the value once, as a storage migration expects.
	for _, s := range []storage.Interface{on, off} {
		rewritten := pods.Update(t, s, "large", payload)
		require.NotEqual(t, last.ResourceVersion, rewritten.ResourceVersion)
		require.Equal(t, s == on, len(encryption.bytes) < 500)
		require.Equal(t, rewritten, pods.Update(t, s, "large", payload))
		for _, reader := range []storage.Interface{on, off} {
			last = &example.Pod{}
			require.NoError(t, reader.Get(t.Context(), pods.Key("large"), storage.GetOptions{}, last))
			require.Equal(t, rewritten, last)
		}
	}
}
