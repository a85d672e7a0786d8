package table

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
)

func FuzzRanges(f *testing.F) {
	f.Add("/pods/", "/pods/a")
	f.Add("/pods/", "/pods0")
	f.Add("a\xff\xff", "b")
	f.Add("\xff", "\xff\xff")
	f.Add(strings.Repeat("k", MaxKeyBytes+5), strings.Repeat("k", MaxKeyBytes))
	f.Fuzz(func(t *testing.T, bound, key string) {
		if bound != "" {
			require.Equal(t, strings.HasPrefix(key, bound), Prefix(bound).Contains(key))
		}
		require.Equal(t, key == bound, Single(bound).Contains(key))
		require.Equal(t, key > bound, Range{}.After(bound).Contains(key))
		key = key[:min(len(key), MaxKeyBytes)]
		for _, keys := range []Range{Prefix(bound), Single(bound), {Start: bound}, {End: bound}} {
			require.Equal(t, keys.Contains(key), keys.Storable().Contains(key))
		}
	})
}

func TestLaneKeysAreSystemRows(t *testing.T) {
	for lane := range revision.Lanes {
		got, ok := LaneOf(LaneKey(lane))
		require.True(t, ok)
		require.Equal(t, lane, got)
		require.True(t, System.Contains(LaneKey(lane)))
		require.False(t, Prefix("").Contains(LaneKey(lane)))
	}
	for _, key := range []string{LaneKey(revision.Lanes), lanePrefix + "-1", lanePrefix + "1", FloorKey, "/lane/01"} {
		_, ok := LaneOf(key)
		require.False(t, ok, "%q", key)
	}
}

func TestManifestFormat(t *testing.T) {
	long := strings.Repeat("k", 200)
	require.Equal(t, "\x02/a\xc8\x01"+long, string(EncodeManifest([]string{"/a", long})))
}

func FuzzManifest(f *testing.F) {
	f.Add(EncodeManifest([]string{"/a", "/b"}))
	f.Add([]byte("\x05abc"))
	f.Add([]byte("\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"))
	f.Add(make([]byte, revision.Slots+1))
	f.Fuzz(func(t *testing.T, manifest []byte) {
		keys, err := DecodeManifest(manifest)
		if err != nil {
			require.ErrorIs(t, err, ErrBadLane)
			return
		}
		require.LessOrEqual(t, len(keys), revision.Slots)
		again, err := DecodeManifest(EncodeManifest(keys))
		require.NoError(t, err)
		require.Equal(t, keys, again)
	})
}

func TestNarrowest(t *testing.T) {
	prefixes := []string{"/a/", "/a/b/", "/a/c/", "/d/"}
	for key, want := range map[string]string{"/a/b/x": "/a/b/", "/a/b/": "/a/b/", "/a/bb": "/a/", "/a/z": "/a/", "/b/x": "", "/": "", "/d/x": "/d/"} {
		require.Equal(t, want, Narrowest(prefixes, key), key)
	}
}
