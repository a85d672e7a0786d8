package stored

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/server/options/encryptionconfig"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/util/feature"

	"github.com/spannerstore/spannerstore/internal/table"
)

// Keyring encrypts and decrypts as an apiserver with the same configuration does. A nil Keyring does neither.
type Keyring struct {
	// keyspace gives the name under which the apiservers know a key. Some providers encrypt that with the value.
	keyspace     table.Keyspace
	transformers encryptionconfig.StaticTransformers
	builtIn      Catalog
}

// LoadKeyring reads an apiserver's --encryption-provider-config. Connections to KMS plugins end with ctx.
func LoadKeyring(ctx context.Context, path string) (*Keyring, error) {
	// The apiservers may have this gate on, and only the plugin can tell whether it still has a value's key.
	if err := feature.DefaultMutableFeatureGate.SetFromMap(map[string]bool{string(features.KMSv1): true}); err != nil {
		return nil, err
	}
	config, err := encryptionconfig.LoadEncryptionConfig(ctx, path, false, "spannerstore")
	if err != nil {
		return nil, withoutContents(err)
	}
	return &Keyring{transformers: config.Transformers, builtIn: BuiltIn()}, nil
}

// withoutContents replaces the decoder's errors that quote the whole file, keys and all.
func withoutContents(err error) error {
	for cause := err; cause != nil; cause = errors.Unwrap(cause) {
		if runtime.IsMissingKind(cause) || runtime.IsMissingVersion(cause) {
			return errors.New("the file has no kind or no apiVersion")
		}
	}
	return err
}

// In returns the same keyring for a cluster in a keyspace.
func (k *Keyring) In(keyspace table.Keyspace) *Keyring {
	if k == nil {
		return nil
	}
	in := *k
	in.keyspace = keyspace
	return &in
}

// Open returns the object in the value of a key, which includes its cluster's prefix. It stays encrypted if the keyring cannot decrypt it.
func (k *Keyring) Open(ctx context.Context, resource Resource, key string, stored []byte) *Object {
	object := NewObject(stored)
	if k == nil || !object.Encrypted() {
		return object
	}
	plain, _, err := k.transformer(resource).TransformFromStorage(ctx, stored, k.contextOf(key))
	// AES-CBC does not always notice a wrong key.
	if opened := object.withValue(inflated(plain)); err == nil && opened.Readable() {
		return opened
	}
	return object
}

// Seal returns the value to store for an object, under the resource's current key.
func (k *Keyring) Seal(ctx context.Context, resource Resource, key string, object *Object) ([]byte, error) {
	if k == nil || !object.Readable() {
		return object.Value, nil
	}
	sealed, err := k.transformer(resource).TransformToStorage(ctx, object.Value, k.contextOf(key))
	if err != nil {
		return nil, fmt.Errorf("cannot encrypt %s: %w", resource.Name, err)
	}
	return sealed, nil
}

// CurrentKey names the key that Seal uses for a resource. It is empty if the resource is not encrypted.
func (k *Keyring) CurrentKey(ctx context.Context, resource Resource) (string, error) {
	sealed, err := k.Seal(ctx, resource, resource.Path, NewObject([]byte(`{"kind":"Sample"}`)))
	return Encryption(sealed), err
}

func (k *Keyring) contextOf(key string) value.Context {
	return value.DefaultContext(k.keyspace.Named(key))
}

func (k *Keyring) transformer(resource Resource) value.Transformer {
	name := schema.ParseGroupResource(resource.Name)
	// Nothing is stored in the group "extensions", and Events are stored in the core group.
	groups := slices.DeleteFunc(slices.Clone(k.builtIn[resource.Name].Groups), func(group string) bool { return group == "extensions" })
	if len(groups) > 0 {
		name.Group = slices.Min(groups)
	}
	return k.transformers.TransformerForResource(name)
}
