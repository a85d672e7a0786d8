package fakeserver

import (
	"regexp"
	"slices"
	"strings"
	"sync"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

// database is a fake Spanner and what DDL has made of its schema. Of a table or an index, it knows only the name.
type database struct {
	*fakespanner.Spanner

	postgreSQL bool

	mu      sync.Mutex
	applied []string
	objects map[string]bool
	// watchesTable is whether the change stream covers every column of the table.
	watchesTable           bool
	streamOptions, options map[string]string
}

func newDatabase(spanner *fakespanner.Spanner) *database {
	return &database{Spanner: spanner, objects: map[string]bool{}, streamOptions: map[string]string{}, options: map[string]string{}}
}

var (
	// ddlPattern finds the verb, the kind of object, its name and the rest.
	ddlPattern     = regexp.MustCompile(`(?s)^(CREATE|ALTER|DROP) (?:NULL_FILTERED )?(TABLE|INDEX|CHANGE STREAM|DATABASE) (\S+)(.*)$`)
	optionPattern  = regexp.MustCompile(`(\w+) = '([^']*)'`)
	watchedPattern = regexp.MustCompile(`FOR (\w+)\s*(\(?)`)
)

func (d *database) applyDDL(statement string) error {
	parts := ddlPattern.FindStringSubmatch(statement)
	if parts == nil {
		return unknown(statement)
	}
	verb, kind, name, rest := parts[1], parts[2], parts[3], parts[4]
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case kind == "DATABASE":
		setOptions(d.options, rest)
	case verb == "CREATE" && d.objects[name]:
		return status.Error(codes.FailedPrecondition, "Duplicate name in schema: "+name)
	case verb != "CREATE" && !d.objects[name]:
		return status.Error(codes.NotFound, "Not found in schema: "+name)
	case verb == "DROP":
		delete(d.objects, name)
	default:
		d.objects[name] = true
	}
	if name == schema.ChangeStream {
		d.changeStream(verb, rest)
	}
	d.applied = append(d.applied, statement)
	return nil
}

// changeStream needs the lock.
func (d *database) changeStream(verb, clauses string) {
	if verb == "DROP" {
		d.watchesTable = false
		clear(d.streamOptions)
	}
	if watched := watchedPattern.FindStringSubmatch(clauses); watched != nil {
		tableName, columns := watched[1], watched[2]
		d.watchesTable = tableName == schema.Table && columns == ""
	}
	setOptions(d.streamOptions, clauses)
	if d.streamOptions["value_capture_type"] == "NEW_ROW" {
		d.CaptureOnlyNewRows()
	}
}

func setOptions(options map[string]string, clauses string) {
	for _, option := range optionPattern.FindAllStringSubmatch(clauses, -1) {
		options[option[1]] = option[2]
	}
}

func (d *database) appliedDDL() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.applied)
}

func (d *database) has(object string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.objects[object]
}

// describeSchema answers the library's two queries of the information schema: for its inventory, and for the dialect.
func (d *database) describeSchema(query string, out *results) error {
	word := scalar("", spannerpb.TypeCode_STRING)
	if d.postgreSQL {
		if !strings.Contains(query, "database_dialect") {
			return status.Error(codes.InvalidArgument, "the query is not in the PostgreSQL dialect")
		}
		out.describe(nil, word)
		return out.add(text("POSTGRESQL"))
	}
	out.describe(nil, word, word, word)
	return out.add(d.inventory()...)
}

func (d *database) inventory() (cells []*value) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for name := range d.objects {
		cells = append(cells, text("object"), text(name), text(""))
	}
	if d.watchesTable {
		cells = append(cells, text("watched"), text(schema.Table), text(""))
	}
	for name, setting := range d.streamOptions {
		cells = append(cells, text("stream"), text(name), text(setting))
	}
	for name, setting := range d.options {
		cells = append(cells, text("database"), text(name), text(setting))
	}
	return cells
}
