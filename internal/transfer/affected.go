package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file has what an import means for records: the tenants that its file
// brings, the dropped clusters that it opens, and the cluster that it is a part of.

// savedAt returns what the import brings for a stored prefix, or nil.
func (j *importJob) savedAt(prefix string) *engine.Saved {
	at, found := slices.BinarySearchFunc(j.saved, prefix, func(saved engine.Saved, prefix string) int { return strings.Compare(saved.Prefix, prefix) })
	if !found {
		return nil
	}
	return &j.saved[at]
}

// planAffected lists the prefixes, other than the claimed one, whose records the import may change as it finishes.
func (j *importJob) planAffected(ctx context.Context, source Source) error {
	var seen []engine.Record
	for _, r := range j.target.Records() {
		switch {
		case r.State == engine.Dropped && len(r.Prefix) < len(j.target.Prefix):
			return r.Closed()
		case r.State == engine.Dropped && j.savedAt(r.Prefix) == nil:
			seen = append(seen, r)
		}
	}
	for _, saved := range j.saved {
		there := j.named.Within(saved.Prefix)
		takes, err := j.takesRecordAt(ctx, there)
		if err != nil {
			return err
		}
		if takes {
			seen = append(seen, there.Record())
		}
	}
	for _, r := range seen {
		filled, err := j.keys.fills(ctx, source, r.Prefix)
		if err != nil {
			return err
		}
		if r.Prefix != j.target.Prefix {
			j.affected = append(j.affected, engine.Affected{Seen: r, Filled: filled, Saved: j.savedAt(r.Prefix)})
		}
	}
	return nil
}

// takesRecordAt keeps a file from changing a tenant or a cluster that is in use outside the claimed prefix.
func (j *importJob) takesRecordAt(ctx context.Context, there *engine.Inspection) (bool, error) {
	switch {
	case strings.HasPrefix(there.Prefix, j.target.Prefix):
		return true, nil
	case strings.HasPrefix(j.target.Prefix, there.Prefix):
		return there.Record().State == engine.Vacant, nil
	default:
		exists, err := clusters.Exists(ctx, there)
		return !exists, err
	}
}

// confirm asks before a new import that does more than fill a prefix which nobody uses.
func (j *importJob) confirm(ctx context.Context) error {
	var effects, dropped []string
	for _, r := range j.target.Records() {
		if r.State == engine.Dropped {
			dropped = append(dropped, r.Prefix)
		}
	}
	if dropped != nil {
		effects = append(effects, fmt.Sprintf("The import ends the chance to undo the drop of %s, and opens what it fills to clients again.", listed(dropped)))
	}
	around, err := j.target.Around(ctx)
	if err != nil {
		return err
	}
	if around != "" && around != j.target.Prefix {
		effects = append(effects, fmt.Sprintf("%s is a part of the cluster %s. Its apiservers cannot reach those keys until the import has finished, "+
			"and no restore will take them back to before it.", j.target.Prefix, around))
	}
	switch {
	case effects == nil:
		return nil
	case j.Confirm == nil:
		return errors.New("nothing was imported. " + strings.Join(effects, " "))
	default:
		return j.Confirm(strings.Join(effects, " ") + " Import?")
	}
}

// informOfSettings follows an import. It names whatever about the tenants is not simply as their clients left it.
func (j *importJob) informOfSettings(ctx context.Context) error {
	if j.file.fromEarlierRelease() {
		j.inform("the file is an earlier release's export, which lacks the tenants' own keys, states and quotas; if it has tenants, " +
			"give each its settings with `spannerstore tenant add` before its clients connect")
	}
	if original := cmp.Or(j.file.soleTenant(), j.file.tenantAt(j.taken)); original != nil && j.saved == nil && original.Prefix != j.named.Prefix {
		name := table.FirstSegment(original.Prefix)
		j.inform("the file's state and quotas are those of the tenant %s, and only an import with --tenant %[1]s takes them", name)
	}
	now, err := j.database.Inspect(ctx, j.named.Prefix)
	if err != nil {
		return err
	}
	var limited, different []string
	for _, saved := range j.saved {
		r := now.Within(saved.Prefix).Record()
		if saved.Tenant && !r.TakesWrites() {
			limited = append(limited, fmt.Sprintf("%s (%s)", r.TenantName(), r.Shown()))
		}
		if saved.Tenant && r.Settings != saved.Settings {
			different = append(different, r.TenantName())
		}
	}
	if limited != nil {
		j.inform("these tenants cannot write: %s", listed(limited))
	}
	if different != nil {
		j.inform("these tenants keep the settings that they had here, which differ from the file's: %s", listed(different))
	}
	return nil
}
