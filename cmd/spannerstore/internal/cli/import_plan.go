package cli

import (
	"cmp"
	"fmt"

	"github.com/spannerstore/spannerstore/internal/transfer"
)

type importPlanReport struct {
	transfer.ImportPlan
	Database string `json:"database"`
}

func (r importPlanReport) text() string {
	lines := []string{"FROM\tTO\tOBJECTS\tSIZE"}
	for _, part := range r.Parts {
		lines = append(lines, fmt.Sprintf("%s\t%s\t%d\t%s", cmp.Or(printable(part.From), "(every key)"), printable(part.To), part.Objects, byteSize(part.Bytes)))
	}
	verdict := fmt.Sprintf("It would write %d objects (%s) to %s.", r.Objects, byteSize(r.Bytes), r.Database)
	switch {
	case r.Done:
		verdict = fmt.Sprintf("It would write nothing, as %s has these %d objects already.", r.Database, r.Objects)
	case r.Resumes:
		verdict += " It would take over an unfinished import."
	}
	return columns(lines...) + savedTenantTable(r.Tenants) + "\n" + verdict + " Nothing was written.\n"
}
