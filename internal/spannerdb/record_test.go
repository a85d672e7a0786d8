package spannerdb

import (
	"testing"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spannerstore/spannerstore/internal/table"
)

type field = spannerpb.StructType_Field

func arrayOf(name string, fields ...*field) *field {
	element := &spannerpb.Type{Code: spannerpb.TypeCode_STRUCT, StructType: &spannerpb.StructType{Fields: fields}}
	return &field{Name: name, Type: &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: element}}
}

func scalar(name string) *field { return &field{Name: name} }

// changeRecordType has the fields that are read, and one that is not.
var changeRecordType = arrayOf("ChangeRecord",
	arrayOf("data_change_record", scalar("commit_timestamp"), scalar("record_sequence"), scalar("server_transaction_id"),
		scalar("table_name"), scalar("transaction_tag"), arrayOf("mods", scalar("keys"), scalar("new_values"), scalar("old_values")),
		scalar("mod_type"), scalar("number_of_records_in_transaction"), scalar("value_capture_type")),
	arrayOf("heartbeat_record", scalar("timestamp")),
	arrayOf("child_partitions_record", scalar("start_timestamp"), arrayOf("child_partitions", scalar("token"))),
).GetType()

// The rows are wire values as JSON, where a struct is a list too.
var wellFormedRows = map[string]table.Record{
	`[[[["1970-01-01T00:00:01.000002Z","00","t","spannerstore_objects",null,[["k","n",null]],"UPDATE","2","NEW_ROW"]],[],[]]]`: {
		At: 1_000_002, Data: &table.DataRecord{
			TransactionID: "t", Sequence: "00", Records: 2, Kind: table.Updated, CaptureType: "NEW_ROW", Mods: []table.Mod{{Keys: "k", NewValues: "n", OldValues: "{}"}},
		},
	},
	`[[[["1970-01-01T00:00:01Z","01","t","another_table",null,[["k","n","o"]],"DELETE","2","NEW_ROW"]],null,null]]`: {
		At: 1_000_000, Data: &table.DataRecord{TransactionID: "t", Sequence: "01", Records: 2, Kind: table.Deleted, CaptureType: "NEW_ROW"},
	},
	`[[[],[["1970-01-01T00:00:02Z"]],[]]]`:               {At: 2_000_000},
	`[[[],[],[["1970-01-01T00:00:03Z",[["a"],["b"]]]]]]`: {At: 3_000_000, Children: []string{"a", "b"}},
}

var malformedRows = []string{
	`"text"`, `[[]]`, `[[[],[],[]]]`, `[[[],[["yesterday"]],[]]]`, `[[[],[],[["1970-01-01T00:00:03Z",[[null]]]]]]`,
	`[[[["1970-01-01T00:00:01Z","00","t","spannerstore_objects",null,[],"UPSERT","1","NEW_ROW"]],[],[]]]`,
	`[[[["1970-01-01T00:00:01Z","00","t","spannerstore_objects",null,[],"INSERT","0","NEW_ROW"]],[],[]]]`,
}

func parseRow(row *structpb.Value) (records []table.Record, err error) {
	err = VisitRecords(changeRecordType, row, func(record table.Record) error {
		records = append(records, record)
		return nil
	})
	return records, err
}

func TestChangeRecordsAreParsedOrRefused(t *testing.T) {
	var row structpb.Value
	for text, want := range wellFormedRows {
		require.NoError(t, row.UnmarshalJSON([]byte(text)))
		records, err := parseRow(&row)
		require.NoError(t, err, text)
		require.Equal(t, []table.Record{want}, records)
	}
	for _, text := range malformedRows {
		require.NoError(t, row.UnmarshalJSON([]byte(text)))
		_, err := parseRow(&row)
		require.ErrorIs(t, err, table.ErrBadRecord, text)
	}
}

func FuzzVisitRecords(f *testing.F) {
	for text := range wellFormedRows {
		f.Add([]byte(text))
	}
	for _, text := range malformedRows {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var row structpb.Value
		if row.UnmarshalJSON(text) != nil {
			return
		}
		records, err := parseRow(&row)
		if err != nil {
			require.ErrorIs(t, err, table.ErrBadRecord)
			require.Empty(t, records, "part of a malformed row was used")
			return
		}
		present := 0
		for _, change := range row.GetListValue().GetValues() {
			for _, ofOneKind := range change.GetListValue().GetValues()[:3] {
				present += len(ofOneKind.GetListValue().GetValues())
			}
		}
		require.Len(t, records, present, "a record was skipped")
	})
}
