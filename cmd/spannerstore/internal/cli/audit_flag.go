package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const auditFlag = "audit-log"

// auditFiles is the --audit-log flag.
type auditFiles []string

func (f *auditFiles) add(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar((*[]string)(f), auditFlag, nil, "an apiserver's audit `file`, or a quoted pattern for several, which says who made each change; can be repeated")
}

// check refuses a pattern that the shell has expanded, whose second file would pass for a key.
func (f *auditFiles) check(args []string) error {
	if len(*f) > 0 && slices.ContainsFunc(args, isFile) {
		return fmt.Errorf("%s is a file; put a pattern for --audit-log in quotes, or repeat the flag", printable(args[slices.IndexFunc(args, isFile)]))
	}
	return nil
}

// read returns nil if the flag was not given.
func (f *auditFiles) read(cmd *cobra.Command, since revision.Revision) (*incident.AuditLog, error) {
	if len(*f) == 0 {
		return nil, nil
	}
	log := incident.NewAuditLog(since.Timestamp().Time())
	return log, log.ReadFiles(cmd.Context(), *f, cmd.ErrOrStderr())
}
