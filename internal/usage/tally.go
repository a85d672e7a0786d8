package usage

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/kubekeys"
)

const (
	// A client chooses its keys, so these bound the resources that have a name in a tally.
	mostResources     = 512
	mostResourceBytes = 128
	// largeValue is the size from which a key's own is remembered.
	largeValue = 32 << 10
	// absent is the size of a key that does not exist.
	absent = -1
)

// Amount counts objects, and the bytes of their keys and values.
type Amount struct {
	Objects int64 `json:"objects"`
	Bytes   int64 `json:"bytes"`
}

func (a Amount) plus(b Amount) Amount { return Amount{a.Objects + b.Objects, a.Bytes + b.Bytes} }

// Resource is the amount of one resource.
type Resource struct {
	Name string `json:"name"`
	Amount
}

// tally is the sum of some rows, or of some changes.
type tally struct {
	// prefix is the start of every key.
	prefix    string
	shares    [shares]Amount
	resources map[string]Amount
	// large has the sizes of large values, by the hash of their key. In a tally of changes, zero stands for one that no longer is.
	large map[uint64]int32
}

var keySeed = maphash.MakeSeed()

func newTally(prefix string) *tally {
	return &tally{prefix: prefix, resources: map[string]Amount{}, large: map[uint64]int32{}}
}

func amountOf(key string, valueBytes int) Amount {
	if valueBytes == absent {
		return Amount{}
	}
	return Amount{1, int64(len(key) + valueBytes)}
}

func (t *tally) change(key string, before, after int) {
	was, is := amountOf(key, before), amountOf(key, after)
	growth, resource := Amount{is.Objects - was.Objects, is.Bytes - was.Bytes}, resourceOf(key[len(t.prefix):])
	s := shareOf(key[len(t.prefix):])
	t.shares[s] = t.shares[s].plus(growth)
	t.addToResource(resource, growth)
	if after >= largeValue {
		t.large[maphash.String(keySeed, key)] = int32(after)
	} else if before >= largeValue {
		t.large[maphash.String(keySeed, key)] = 0
	}
}

func (t *tally) addToResource(name string, growth Amount) {
	sum, known := t.resources[name]
	if known || len(t.resources) < mostResources && len(name) <= mostResourceBytes {
		// The name must not keep its whole key alive.
		t.resources[strings.Clone(name)] = sum.plus(growth)
	}
}

// forgetGone is for a tally of rows, after a change to key.
func (t *tally) forgetGone(key string) {
	if hash := maphash.String(keySeed, key); t.large[hash] == 0 {
		delete(t.large, hash)
	}
}

// include adds later changes to a tally of rows.
func (t *tally) include(changes *tally) {
	for s, growth := range changes.shares {
		t.shares[s] = t.shares[s].plus(growth)
	}
	for name, growth := range changes.resources {
		t.addToResource(name, growth)
	}
	maps.Copy(t.large, changes.large)
	maps.DeleteFunc(t.large, func(_ uint64, size int32) bool { return size == 0 })
}

func (t *tally) largest(count int) (found []Resource) {
	for name, amount := range t.resources {
		if amount.Objects > 0 {
			found = append(found, Resource{strings.ToValidUTF8(name, "?"), amount})
		}
	}
	slices.SortFunc(found, func(a, b Resource) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Name, b.Name)) })
	return found[:min(count, len(found))]
}

// resourceOf names the resource of a key, which is given without its tenant's prefix.
func resourceOf(key string) string {
	// Own keys start with the apiserver's prefix, such as /registry.
	if own, rooted := strings.CutPrefix(key, "/"); rooted {
		first, rest, _ := strings.Cut(own, "/")
		if !strings.Contains(rest, "/") {
			return first
		}
		key = rest
	}
	resource := kubekeys.ResourceOf(strings.TrimPrefix(key, "registry/"))
	if resource.Group() != "" {
		return resource.Path
	}
	return resource.Name
}
