package spannerstore

import (
	"context"
	"errors"

	"k8s.io/apiserver/pkg/storage/value"

	"github.com/spannerstore/spannerstore/internal/frame"
)

// compressor applies upstream's --storage-compression-config, before encryption.
// It reads frames whatever the rule, so that turning compression off strands no data.
type compressor struct {
	value.Transformer
	compressionRule
}

// compressionRule is zero for a resource that is not compressed.
type compressionRule struct {
	enabled    bool
	leastBytes int
}

func (r compressionRule) frames(plain []byte) bool {
	return frame.Is(plain) || r.enabled && r.leastBytes <= len(plain) && len(plain) <= frame.MaxPlainBytes
}

func (c compressor) TransformToStorage(ctx context.Context, plain []byte, authenticated value.Context) ([]byte, error) {
	if c.frames(plain) {
		plain = frame.Pack(plain)
	}
	return c.Transformer.TransformToStorage(ctx, plain, authenticated)
}

func (c compressor) TransformFromStorage(ctx context.Context, stored []byte, authenticated value.Context) ([]byte, bool, error) {
	decrypted, stale, err := c.Transformer.TransformFromStorage(ctx, stored, authenticated)
	if err != nil {
		return nil, false, err
	}
	plain, err := frame.Unpack(decrypted)
	if err != nil {
		return nil, false, frameError{err}
	}
	return plain, stale || frame.Is(decrypted) != c.frames(plain), nil
}

type frameError struct{ error }

// DataCorruption keeps a frame that a later release could read from being deleted as corrupt.
func (e frameError) DataCorruption() bool { return errors.Is(e.error, frame.ErrDamaged) }
