package schema

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spannerstore/spannerstore/internal/diagnosis"
	"github.com/spannerstore/spannerstore/internal/table"
)

var (
	// ErrUnusable is wrapped by every error that says what is wrong with a schema.
	ErrUnusable = errors.New("unusable schema")
	// ErrDialect is the ErrUnusable of a database that does not speak GoogleSQL.
	ErrDialect = fmt.Errorf("%w", ErrUnusable)
	// ErrDDL is wrapped by Spanner's refusal to change a schema.
	ErrDDL = errors.New("applying DDL")
)

// State is what a database has of the schema.
type State struct {
	// Version is zero until the schema has been created in full.
	Version int
	// Missing names the tables, indexes and streams that are absent or not ready.
	Missing []string
	// StreamOptions and DatabaseOptions have only the options that are set.
	StreamOptions, DatabaseOptions map[string]string
	// StreamWatchesTable is whether the change stream covers every column of the table.
	StreamWatchesTable bool
}

// The information schema needs only the right to read, unlike the admin API.
const inventory = `
SELECT 'object', table_name, '' FROM information_schema.tables WHERE table_schema = ''
UNION ALL SELECT 'object', index_name, '' FROM information_schema.indexes
  WHERE table_schema = '' AND index_state = 'READ_WRITE'
UNION ALL SELECT 'object', change_stream_name, '' FROM information_schema.change_streams
UNION ALL SELECT 'watched', table_name, '' FROM information_schema.change_stream_tables
  WHERE change_stream_name = @stream AND all_columns
UNION ALL SELECT 'stream', option_name, option_value FROM information_schema.change_stream_options
  WHERE change_stream_name = @stream
UNION ALL SELECT 'database', option_name, option_value FROM information_schema.database_options`

// Inspect reads the schema's state.
func Inspect(ctx context.Context, client *spanner.Client) (State, error) {
	state := State{StreamOptions: map[string]string{}, DatabaseOptions: map[string]string{}}
	present := map[string]bool{}
	statement := spanner.NewStatement(inventory)
	statement.Params["stream"] = ChangeStream
	err := client.Single().QueryWithOptions(ctx, statement, spanner.QueryOptions{RequestTag: "schema"}).Do(func(row *spanner.Row) error {
		var kind, name, value string
		if err := row.Columns(&kind, &name, &value); err != nil {
			return err
		}
		switch kind {
		case "object":
			present[name] = true
		case "watched":
			state.StreamWatchesTable = state.StreamWatchesTable || name == Table
		case "stream":
			state.StreamOptions[strings.ToLower(name)] = value
		case "database":
			state.DatabaseOptions[strings.ToLower(name)] = value
		}
		return nil
	})
	if err != nil {
		return State{}, blameDialect(ctx, client, err)
	}
	for name := range present {
		if digits, ok := strings.CutPrefix(name, versionTablePrefix); ok {
			if version, err := strconv.Atoi(digits); err == nil {
				state.Version = max(state.Version, version)
			}
		}
	}
	for _, statement := range Statements() {
		if name := created(statement); !present[name] {
			state.Missing = append(state.Missing, name)
		}
	}
	return state, nil
}

// Check returns an error, with the command that mends it, unless this code can serve the database.
func Check(ctx context.Context, client *spanner.Client) error {
	state, err := Inspect(ctx, client)
	if err != nil {
		return err
	}
	return state.Problem(client.DatabaseName())
}

// Problem returns why this code cannot serve database, and the fix, or nil.
func (s State) Problem(database string) error {
	found := &diagnosis.Error{Fix: fmt.Sprintf("run `spannerstore init --database %s`, or start with --spanner-create-schema", database)}
	switch fault := s.streamFault(); {
	case s.Version > Version:
		found.Cause = fmt.Sprintf("%s has schema version %d, and this build knows only version %d", database, s.Version, Version)
		found.Fix = "run a newer build (`go get github.com/spannerstore/spannerstore@latest`)"
	case len(s.Missing) == len(Statements()):
		found.Cause = database + " has no spannerstore schema"
	case len(s.Missing) > 0:
		found.Cause = database + " has a partial schema, without " + strings.Join(s.Missing, ", ")
	case fault != "":
		found.Cause = "change stream " + ChangeStream + " " + fault
		found.Fix = "apply `DROP CHANGE STREAM " + ChangeStream + "`, then " + found.Fix
	default:
		return nil
	}
	return fmt.Errorf("%w: %w", ErrUnusable, found)
}

// streamFault names a setting under which the stream would hide changes, or send them in another form.
func (s State) streamFault() string {
	if !s.StreamWatchesTable {
		return "does not watch all of " + Table
	}
	if capture := s.StreamOptions["value_capture_type"]; capture != table.CaptureType {
		return fmt.Sprintf("has value_capture_type %q, not %s", capture, table.CaptureType)
	}
	if s.StreamOptions["partition_mode"] == "MUTABLE_KEY_RANGE" {
		return "has partition_mode MUTABLE_KEY_RANGE, which is not supported"
	}
	for _, option := range []string{"exclude_insert", "exclude_update", "exclude_delete"} {
		if strings.EqualFold(s.StreamOptions[option], "true") {
			return "has " + option + " set"
		}
	}
	return ""
}

// dialectQuery means the same in both dialects, which the inventory does not.
const dialectQuery = "SELECT option_value FROM information_schema.database_options WHERE option_name = 'database_dialect'"

// blameDialect returns the inventory's error, unless the database's dialect accounts for it.
func blameDialect(ctx context.Context, client *spanner.Client, refusal error) error {
	if spanner.ErrCode(refusal) != codes.InvalidArgument {
		return refusal
	}
	var dialect string
	rows := client.Single().QueryWithOptions(ctx, spanner.NewStatement(dialectQuery), spanner.QueryOptions{RequestTag: "schema"})
	if err := rows.Do(func(row *spanner.Row) error { return row.Columns(&dialect) }); err != nil || dialect != "POSTGRESQL" {
		return refusal
	}
	return fmt.Errorf("%w: %w", ErrDialect, &diagnosis.Error{
		Cause: client.DatabaseName() + " has the PostgreSQL dialect, which cannot be changed",
		Fix:   "create another database with `gcloud spanner databases create --database-dialect=GOOGLE_STANDARD_SQL`",
	})
}
