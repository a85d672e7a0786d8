// Package schema creates and checks the tables, the index and the change stream.
//
// The version is the name of an empty table that is created last. It is not a
// row, so that a schema applied by other tools, which run only DDL, is whole.
package schema

import (
	_ "embed"
	"regexp"
	"strings"
)

// Version is the schema version that this code reads and writes.
const Version = 1

// The names in the schema.
const (
	Table        = "spannerstore_objects"
	ExpiryIndex  = "spannerstore_expiry"
	ChangeStream = "spannerstore_changes"

	versionTablePrefix = "spannerstore_schema_v"
)

//go:embed v1.sql
var ddl string

// Statements returns the DDL in the order in which it is applied.
func Statements() []string {
	var statements []string
	for statement := range strings.SplitSeq(strings.TrimSuffix(strings.TrimSpace(ddl), ";"), ";") {
		statements = append(statements, strings.TrimSpace(statement))
	}
	return statements
}

var objectName = regexp.MustCompile(`spannerstore_\w+`)

// created returns the name of what a statement creates.
func created(statement string) string { return objectName.FindString(statement) }
