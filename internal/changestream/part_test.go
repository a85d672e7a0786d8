package changestream

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

func cell(column, value string) string {
	return fmt.Sprintf(`{"position":"7",%q:%q}`, column, base64.StdEncoding.EncodeToString([]byte(value)))
}

func FuzzDecode(f *testing.F) {
	f.Add(uint8(0), cell("key", "/a"), cell("value", "new"), "{}")
	f.Add(uint8(1), cell("key", "/a"), cell("value", "new"), cell("value", "old"))
	f.Add(uint8(1), cell("key", "/a"), cell("value", "unchanged"), `{"position":"1"}`)
	f.Add(uint8(2), cell("key", "/a"), "{}", cell("value", ""))
	f.Add(uint8(2), cell("key", "/a"), "{}", "{}")
	f.Add(uint8(0), `{"key":"not base64"}`, `{"value":null}`, `{"value":`)
	f.Add(uint8(0), `{"key":"Lw\u003d\u003d"}`, `{"value":"\/w=="} x`, ``)
	f.Fuzz(func(t *testing.T, kindIndex uint8, keys, newValues, oldValues string) {
		kind := []table.Kind{table.Created, table.Updated, table.Deleted}[kindIndex%3]
		record := &table.DataRecord{Records: 1, Kind: kind, Mods: []table.Mod{{Keys: keys, NewValues: newValues, OldValues: oldValues}}}
		decoded, err := decode(1, record, allValues)
		if err != nil {
			require.ErrorIs(t, err, table.ErrBadRecord)
			return
		}
		row := decoded.rows[0]
		require.Equal(t, kind != table.Deleted, row.Value != nil)
		require.Equal(t, kind != table.Created, row.Previous != nil)
		// The standard parser is too slow for the stream, but can say what is right.
		var reference map[string]json.RawMessage
		var key []byte
		if json.Unmarshal([]byte(keys), &reference) == nil && json.Unmarshal(reference["key"], &key) == nil && key != nil {
			require.Equal(t, string(key), row.Key)
		}
		whole, complete := new(assembler).add(decoded)
		require.True(t, complete, "the record was skipped")
		require.Equal(t, Transaction{At: 1, External: []string{row.Key}}, whole, "no commit has a single row")
	})
}

func laneMod(lane int, sequence string, manifest ...string) table.Mod {
	values, _ := json.Marshal(map[string][]byte{"value": []byte(sequence), "manifest": table.EncodeManifest(manifest)}) // Bytes always encode.
	return table.Mod{Keys: cell("key", table.LaneKey(lane)), NewValues: string(values), OldValues: "{}"}
}

// partsOf makes one transaction of records.
func partsOf(t *testing.T, records ...table.DataRecord) (parts []part) {
	for i, record := range records {
		record.TransactionID, record.Sequence, record.Records = "transaction", fmt.Sprint(i), len(records)
		decoded, err := decode(9, &record, allValues)
		require.NoError(t, err)
		parts = append(parts, decoded)
	}
	return parts
}

func TestCommitIsWholeOnlyWithEveryDistinctRecord(t *testing.T) {
	parts := partsOf(t,
		table.DataRecord{Kind: table.Deleted, Mods: []table.Mod{{Keys: cell("key", "/gone"), OldValues: cell("value", "last")}}},
		table.DataRecord{Kind: table.Updated, Mods: []table.Mod{{Keys: cell("key", "/same"), NewValues: cell("value", "v"), OldValues: "{}"}}},
		table.DataRecord{Kind: table.Updated, Mods: []table.Mod{laneMod(3, "12", "/same", "/gone")}},
	)
	want := &table.Commit{Lane: 3, Sequence: 12, At: 9, Changes: []table.Change{
		{Key: "/same", Kind: table.Updated, Revision: revision.New(9, 3, 0), Value: []byte("v"), Previous: []byte("v")},
		{Key: "/gone", Kind: table.Deleted, Revision: revision.New(9, 3, 1), Previous: []byte("last")},
	}}
	random := rand.New(rand.NewPCG(1, 0))
	for range 50 {
		var a assembler
		var whole Transaction
		for seen := map[int]bool{}; len(seen) < len(parts); {
			require.Nil(t, whole.Commit)
			i := random.IntN(len(parts))
			seen[i] = true
			whole, _ = a.add(parts[i])
		}
		require.Equal(t, want, whole.Commit)
		require.Zero(t, a.bytes)
	}
}

func TestRowsThatDisagreeWithTheirManifestAreAnExternalWrite(t *testing.T) {
	object := table.Mod{Keys: cell("key", "/a"), NewValues: cell("value", "v")}
	for _, mods := range [][]table.Mod{
		{object, laneMod(1, "1", "/b")},
		{object, laneMod(1, "1", "/a", "/b")},
		{object, laneMod(1, "one", "/a")},
		{object, laneMod(1, "1", "/a"), laneMod(2, "1", "/a")},
	} {
		whole, _ := new(assembler).add(partsOf(t, table.DataRecord{Kind: table.Created, Mods: mods})[0])
		require.Nil(t, whole.Commit)
		require.True(t, whole.TouchesLanes())
	}
}
