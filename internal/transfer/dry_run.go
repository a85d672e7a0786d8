package transfer

import (
	"context"
	"errors"
	"strings"

	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

// ImportPlan is what an import would do.
type ImportPlan struct {
	Contents
	Parts []ImportPart `json:"parts"`
	// Tenants are those whose settings the file brings.
	Tenants []engine.Saved `json:"tenants,omitempty"`
	// Done means that the database has these objects already, and Resumes that an unfinished import would be taken over.
	Done    bool `json:"alreadyImported,omitzero"`
	Resumes bool `json:"resumes,omitzero"`
}

// ImportPart is the keys that would be stored under one prefix.
type ImportPart struct {
	From    string `json:"from"`
	To      string `json:"to"`
	Objects int64  `json:"objects"`
	Bytes   int64  `json:"bytes"`
}

// PlanImport reads the whole source, and fails where Import would refuse it. It writes nothing, and
// does not listen for the clients of a running source. What Import would ask, it tells.
func PlanImport(ctx context.Context, database *engine.Engine, source Source, options ImportOptions) (plan ImportPlan, _ error) {
	j, err := newImportJob(ctx, database, source, options)
	if err != nil {
		return plan, err
	}
	if err := j.checkNoReplica(ctx); err != nil {
		return plan, err
	}
	j.Confirm = func(question string) error {
		j.inform("it would ask first: %s", strings.TrimSuffix(question, ". Import?"))
		return nil
	}
	if plan.Contents, _, err = j.survey(ctx, source, func(entry table.Row) { plan.add(j.keys, entry) }); err != nil {
		return plan, err
	}
	plan.Tenants = tenantsAmong(j.saved)
	plan.Resumes = j.target.Record().Unfinished() != nil
	if j.etcd != nil {
		if followed, err := j.followed(ctx, j.etcd); followed != nil || err != nil {
			return plan, err
		}
	}
	err = j.checkClaim(ctx, source, plan.Contents)
	if plan.Done = errors.Is(err, errAlreadyImported); plan.Done {
		return plan, nil
	}
	return plan, err
}

// add takes the entries in order, under their stored keys.
func (p *ImportPlan) add(keys selection, entry table.Row) {
	to := keys.to
	if segment := table.FirstSegment(entry.Key); segment != "" && len(to) <= len("/") {
		to = table.TenantPrefix(segment)
	}
	if len(p.Parts) == 0 || p.Parts[len(p.Parts)-1].To != to {
		p.Parts = append(p.Parts, ImportPart{From: keys.original(to), To: to})
	}
	part := &p.Parts[len(p.Parts)-1]
	part.Objects++
	part.Bytes += int64(len(entry.Key) + len(entry.Value))
}
