package spannerdb

import (
	"fmt"
	"strconv"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
)

var modKinds = map[string]table.Kind{"INSERT": table.Created, "UPDATE": table.Updated, "DELETE": table.Deleted}

// VisitRecords parses one row of a change-stream query. It walks the wire values
// itself because the client's struct decoding parses each JSON cell into maps.
func VisitRecords(columnType *spannerpb.Type, column *structpb.Value, visit func(table.Record) error) error {
	var fault error
	var records []table.Record
	for _, change := range (cell{columnType, column, &fault}).elements() {
		before := len(records)
		for _, data := range change.field("data_change_record").elements() {
			records = append(records, table.Record{At: data.field("commit_timestamp").timestamp(), Data: parseData(data)})
		}
		for _, heartbeat := range change.field("heartbeat_record").elements() {
			records = append(records, table.Record{At: heartbeat.field("timestamp").timestamp()})
		}
		for _, split := range change.field("child_partitions_record").elements() {
			record := table.Record{At: split.field("start_timestamp").timestamp()}
			for _, child := range split.field("child_partitions").elements() {
				record.Children = append(record.Children, child.field("token").text())
			}
			records = append(records, record)
		}
		if len(records) == before {
			change.fail("a record of no known kind")
		}
	}
	if fault != nil {
		return fault
	}
	for _, record := range records {
		if err := visit(record); err != nil {
			return err
		}
	}
	return nil
}

func parseData(data cell) *table.DataRecord {
	record := &table.DataRecord{
		TransactionID: data.field("server_transaction_id").text(),
		Sequence:      data.field("record_sequence").text(),
		Kind:          modKinds[data.field("mod_type").text()],
		CaptureType:   data.field("value_capture_type").text(),
	}
	var err error
	if record.Records, err = strconv.Atoi(data.field("number_of_records_in_transaction").text()); err != nil || record.Records < 1 {
		data.fail("a bad record count")
	}
	if record.Kind == 0 {
		data.fail("an unknown mod_type")
	}
	// Another table's record still counts towards its transaction.
	if data.field("table_name").text() != schema.Table {
		return record
	}
	mods := data.field("mods").elements()
	record.Mods = make([]table.Mod, len(mods))
	for i, mod := range mods {
		record.Mods[i] = table.Mod{
			Keys:      mod.field("keys").text(),
			NewValues: mod.field("new_values").json(),
			OldValues: mod.field("old_values").json(),
		}
	}
	return record
}

// cell is a wire value with its type. Its methods note the first fault and go
// on with zero values, so that a parser checks once, at the end.
type cell struct {
	kind  *spannerpb.Type
	value *structpb.Value
	fault *error
}

func (c cell) fail(what string) {
	if *c.fault == nil {
		*c.fault = fmt.Errorf("%w: %s", table.ErrBadRecord, what)
	}
}

func (c cell) null() bool {
	_, null := c.value.GetKind().(*structpb.Value_NullValue)
	return null
}

// field goes by name, as Spanner may add fields.
func (c cell) field(name string) cell {
	values := c.value.GetListValue().GetValues()
	for i, field := range c.kind.GetStructType().GetFields() {
		if field.GetName() == name && i < len(values) {
			return cell{field.GetType(), values[i], c.fault}
		}
	}
	c.fail("no field " + name)
	return cell{fault: c.fault}
}

func (c cell) elements() []cell {
	list := c.value.GetListValue()
	if list == nil && !c.null() {
		c.fail("a value that is not an array")
	}
	elements := make([]cell, len(list.GetValues()))
	for i, value := range list.GetValues() {
		elements[i] = cell{c.kind.GetArrayElementType(), value, c.fault}
	}
	return elements
}

func (c cell) text() string {
	text := c.value.GetStringValue()
	if text == "" {
		c.fail("a missing string")
	}
	return text
}

func (c cell) json() string {
	if c.null() {
		return "{}"
	}
	return c.text()
}

func (c cell) timestamp() revision.Timestamp {
	at, err := time.Parse(time.RFC3339Nano, c.text())
	if err != nil {
		c.fail("a bad timestamp")
	}
	return revision.FromTime(at)
}
