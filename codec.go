package spannerstore

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	etcdmetrics "k8s.io/apiserver/pkg/storage/etcd3/metrics"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/identity"
	utilfeature "k8s.io/apiserver/pkg/util/feature"

	"github.com/spannerstore/spannerstore/internal/frame"
	"github.com/spannerstore/spannerstore/internal/revision"
)

var versioner = storage.APIObjectVersioner{}

// codec maps keys and objects to the same bytes as the etcd3 store does, so that
// data, ciphertext included, moves between the two unchanged.
type codec struct {
	// pathPrefix starts with a slash unless it is empty, and does not end with one.
	pathPrefix     string
	resourcePrefix string
	resource       schema.GroupResource
	encoder        runtime.Encoder
	decoder        etcd3.Decoder
	transformer    value.Transformer
	// reportsCorruption is whether unreadable objects are named as such, and may be deleted.
	reportsCorruption bool
}

func newCodec(config storagebackend.ConfigForResource, resourcePrefix string) *codec {
	c := &codec{
		pathPrefix:        strings.TrimSuffix(path.Join("/", config.Prefix), "/"),
		resourcePrefix:    resourcePrefix,
		resource:          config.GroupResource,
		encoder:           config.Codec,
		decoder:           etcd3.NewDefaultDecoder(config.Codec, versioner),
		transformer:       config.Transformer,
		reportsCorruption: utilfeature.DefaultFeatureGate.Enabled(features.AllowUnsafeMalformedObjectDeletion),
	}
	if c.transformer == nil {
		c.transformer = identity.NewEncryptCheckTransformer()
	}
	c.transformer = transformer{c.transformer, compressionRuleOf(config), c.reportsCorruption}
	return c
}

// storageKey checks a key. A recursive one comes back with a trailing slash.
func (c *codec) storageKey(key string, recursive bool) (string, error) {
	key, err := storage.PrepareKey(c.resourcePrefix, key, recursive)
	if err != nil {
		return "", err
	}
	return c.pathPrefix + "/" + strings.TrimPrefix(key, "/"), nil
}

// encode clears the object's resourceVersion, which is never stored, and serializes it.
func (c *codec) encode(object runtime.Object) ([]byte, error) {
	if err := versioner.PrepareObjectForStorage(object); err != nil {
		return nil, fmt.Errorf("preparing the object for storage: %w", err)
	}
	return runtime.Encode(c.encoder, object)
}

// seal encrypts. The storage key is the authenticated data, so a value cannot be moved to another.
func (c *codec) seal(ctx context.Context, key string, plain []byte) ([]byte, error) {
	stored, err := c.transformer.TransformToStorage(ctx, plain, value.DefaultContext(key))
	if err != nil {
		return nil, storage.NewInternalError(err)
	}
	return stored, nil
}

// unseal decrypts. A stale value would be sealed differently now.
func (c *codec) unseal(ctx context.Context, key string, stored []byte) (plain []byte, stale bool, err error) {
	return c.transformer.TransformFromStorage(ctx, stored, value.DefaultContext(key))
}

// decodeInto fills object, and sets its resourceVersion.
func (c *codec) decodeInto(plain []byte, rev revision.Revision, object runtime.Object) error {
	return c.decodeFailure(c.decoder.Decode(plain, object, int64(rev)))
}

// decode returns an object, of the type that newObject gives if the codec can.
func (c *codec) decode(ctx context.Context, plain []byte, rev revision.Revision, newObject func() runtime.Object) (runtime.Object, error) {
	object, err := c.decoder.DecodeListItem(ctx, plain, uint64(rev), newObject)
	return object, c.decodeFailure(err)
}

func (c *codec) decodeFailure(err error) error {
	if err == nil {
		return nil
	}
	etcdmetrics.RecordDecodeError(c.resource)
	if c.reportsCorruption {
		return &corruptError{step: "decoded", cause: err}
	}
	return err
}

// transformer adds upstream's --storage-compression-config to a resource's encryption. It reads
// compressed values whatever the rule, so that they can still be read once compression is turned off.
type transformer struct {
	encryption        value.Transformer
	compression       compressionRule
	reportsCorruption bool
}

// compressionRule is zero for a resource that is not compressed.
type compressionRule struct {
	enabled    bool
	leastBytes int
}

func (r compressionRule) frames(plain []byte) bool {
	return frame.Is(plain) || r.enabled && r.leastBytes <= len(plain) && len(plain) <= frame.MaxPlainBytes
}

func (t transformer) TransformToStorage(ctx context.Context, plain []byte, authenticated value.Context) ([]byte, error) {
	if t.compression.frames(plain) {
		plain = frame.Pack(plain)
	}
	return t.encryption.TransformToStorage(ctx, plain, authenticated)
}

func (t transformer) TransformFromStorage(ctx context.Context, stored []byte, authenticated value.Context) ([]byte, bool, error) {
	decrypted, stale, err := t.encryption.TransformFromStorage(ctx, stored, authenticated)
	if err != nil {
		return nil, false, t.failure(err)
	}
	plain, err := frame.Unpack(decrypted)
	if err != nil {
		return nil, false, t.failure(frameError{err})
	}
	return plain, stale || frame.Is(decrypted) != t.compression.frames(plain), nil
}

func (t transformer) failure(err error) error {
	if t.reportsCorruption && isDamage(err) {
		return &corruptError{step: "transformed", cause: err}
	}
	return err
}

type frameError struct{ error }

// DataCorruption keeps a frame that a later release could read from being deleted as corrupt.
func (e frameError) DataCorruption() bool { return errors.Is(e.error, frame.ErrDamaged) }

// corruptError marks stored bytes that cannot be read. Upstream's type for this is private.
type corruptError struct {
	step  string
	cause error
}

func (e *corruptError) Error() string {
	return fmt.Sprintf("the stored object cannot be %s: %v", e.step, e.cause)
}

func (e *corruptError) Unwrap() error { return e.cause }

func isCorrupt(err error) bool {
	_, corrupt := errors.AsType[*corruptError](err)
	return corrupt
}

// isDamage takes any failure to read a value for damage, unless the failure itself says otherwise.
func isDamage(err error) bool {
	var judged interface{ DataCorruption() bool }
	return !errors.As(err, &judged) || judged.DataCorruption()
}
