package spannerdb

import (
	"fmt"
	"regexp"
	"strings"
)

// Name locates a database: its resource name, and the Spanner that knows it by that name.
type Name struct {
	Project, Instance, Database string
	Connection                  Connection
}

var namePattern = regexp.MustCompile(
	`^projects/([a-zA-Z0-9][-\w.:]*)/instances/([a-zA-Z][-a-zA-Z0-9]*)/databases/([a-zA-Z][-\w]*)$`)

// ParseName accepts a name as people paste it: with space around it, a trailing
// slash, or the service's prefix.
func ParseName(text string) (Name, error) {
	clean := strings.Trim(strings.TrimPrefix(strings.TrimSpace(text), "//spanner.googleapis.com"), "/")
	parts := namePattern.FindStringSubmatch(clean)
	if parts == nil {
		return Name{}, fmt.Errorf("malformed Spanner database name %q: write it as projects/PROJECT/instances/INSTANCE/databases/DATABASE", text)
	}
	return Name{Project: parts[1], Instance: parts[2], Database: parts[3]}, nil
}

// InstanceName returns the resource name of the database's instance.
func (n Name) InstanceName() string { return "projects/" + n.Project + "/instances/" + n.Instance }

func (n Name) String() string { return n.InstanceName() + "/databases/" + n.Database }
