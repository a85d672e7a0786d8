package transfer

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/etcdsource"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file decides which of a source's keys an import takes, and where they go.

// defaultPrefix is kube-apiserver's default --etcd-prefix.
const defaultPrefix = "/registry/"

func newImportJob(ctx context.Context, database *engine.Engine, source Source, options ImportOptions) (*importJob, error) {
	j, err := aim(ctx, database, source, options)
	if err != nil {
		return nil, err
	}
	return j, j.checkLeftOut(ctx, source)
}

func aim(ctx context.Context, database *engine.Engine, source Source, options ImportOptions) (j *importJob, err error) {
	j = &importJob{ImportOptions: options, database: database}
	j.etcd, _ = source.(*etcdsource.Reader)
	if j.file, err = readManifest(source); err != nil {
		return nil, err
	}
	if j.Tenant != "" {
		err = j.aimAtTenant(ctx, source)
	} else {
		err = j.aimAtPrefix(ctx, source)
	}
	if err != nil {
		return nil, err
	}
	if err := j.target.OtherWork(); err != nil {
		return nil, err
	}
	return j, j.planAffected(ctx, source)
}

func (j *importJob) aimAtPrefix(ctx context.Context, source Source) (err error) {
	j.taken = cmp.Or(j.Prefix, "/")
	if j.To != "" {
		j.taken = cmp.Or(j.Prefix, defaultPrefix)
	}
	j.keys = moving(j.taken, cmp.Or(j.To, j.taken))
	if j.named, err = j.database.Inspect(ctx, j.keys.to); err != nil {
		return err
	}
	j.target = j.named
	if j.keys == moving("/", "/") && j.target.Record().Unfinished() == nil {
		// An import of everything from a source with one cluster leaves the rest of the database free.
		common, err := commonPrefix(ctx, source, j.target.Unfinished())
		if err != nil {
			return err
		}
		if work := j.target.Unfinished(); common == "/" && len(work) > 0 {
			return fmt.Errorf("the source has keys outside %s, and %w", work[0].Prefix, work[0].Unfinished())
		}
		j.keys, j.target = moving(common, common), j.named.Within(common)
	}
	if j.To == "" && j.file.asStored() {
		for _, saved := range j.file.Records {
			if table.Prefix(saved.Prefix).Overlaps(table.Prefix(j.taken)) {
				j.saved = append(j.saved, saved)
			}
		}
	}
	return j.checkTenantsFit(ctx, source)
}

// checkTenantsFit refuses to store keys where their tenant could not reach them.
func (j *importJob) checkTenantsFit(ctx context.Context, source Source) error {
	for _, r := range j.target.Records() {
		if !r.Tenant {
			continue
		}
		filled, err := j.keys.fills(ctx, source, r.Prefix)
		if err != nil {
			return err
		}
		own, err := j.keys.fills(ctx, source, r.Prefix+"/")
		if saved := j.savedAt(r.Prefix); saved != nil && saved.Tenant {
			own = saved.OwnKeys
		}
		switch {
		case err != nil:
			return err
		case filled && r.OwnKeys && !own:
			return fmt.Errorf("%s belongs to a tenant with own keys; import into it with --tenant", r.Prefix)
		case filled && own && !r.OwnKeys:
			return errNeedsOwnKeys(r.Prefix, r.TenantName())
		}
	}
	return nil
}

func errNeedsOwnKeys(from, tenant string) error {
	return fmt.Errorf("%s has own keys in the source, and the tenant %s has none here; "+
		"import it unrenamed into a tenant that was added with --own-keys", from, tenant)
}

// aimAtTenant claims the whole tenant, unless that has keys and the import is of a part.
func (j *importJob) aimAtTenant(ctx context.Context, source Source) (err error) {
	if j.target, err = j.database.InspectTenant(ctx, j.Tenant); err != nil {
		return err
	}
	j.named = j.target
	record := j.target.Record()
	if j.cloneOf != "" && record.Began != j.cloneInto {
		return fmt.Errorf("%w the tenant %s, so this one writes nothing", engine.ErrTakenOver, j.Tenant)
	}
	if saved := j.file.tenantAt(record.Prefix); saved != nil {
		if j.file.soleTenant() == nil {
			// The name chooses one of the file's clusters.
			j.Prefix = cmp.Or(j.Prefix, j.file.inFile(*saved))
		}
		if j.file.soleTenant() != nil || strings.HasPrefix(j.Prefix, j.file.inFile(*saved)) {
			j.saved = []engine.Saved{*saved}
		}
	}
	ownKeys := record.OwnKeys
	if !record.Tenant && j.saved != nil {
		ownKeys = j.saved[0].OwnKeys
	} else if record.State == engine.Vacant {
		return fmt.Errorf("there is no tenant %s; add it with `spannerstore tenant add`", j.Tenant)
	}

	stored, err := j.hasStoredOwnKeys(ctx, source)
	switch {
	case err != nil:
		return err
	case stored && (!ownKeys || j.To != ""):
		return errNeedsOwnKeys(j.Prefix, j.Tenant)
	case stored:
		// Its clients will know each key by the name that they did.
		j.keys = selection{from: j.Prefix, to: record.Prefix}
	case ownKeys:
		j.keys = j.asOwnKeys()
	default:
		j.keys, err = j.underTenantsPrefix(ctx, source)
	}
	if err != nil {
		return err
	}
	j.taken = j.keys.from
	if record.State != engine.Serving {
		return nil
	}
	return j.narrowToPart(ctx, source)
}

// narrowToPart lets a tenant that has keys take in a part of a cluster, but never a second whole one.
func (j *importJob) narrowToPart(ctx context.Context, source Source) error {
	first, err := j.target.Present.First(ctx, clusterKeys)
	if err != nil || first == nil {
		return err
	}
	part, err := partOfCluster(ctx, source, j.keys.from)
	if part != "" {
		j.target, j.saved = j.target.Within(j.keys.to), nil
	}
	return err
}

// hasStoredOwnKeys reports whether the chosen prefix is a tenant's, with own keys after it.
func (j *importJob) hasStoredOwnKeys(ctx context.Context, source Source) (bool, error) {
	if j.Prefix != table.TenantPrefix(table.FirstSegment(j.Prefix)) {
		return false, nil
	}
	if saved := cmp.Or(j.file.soleTenant(), j.file.tenantAt(j.Prefix)); saved != nil {
		return saved.OwnKeys && j.file.asStored(), nil
	}
	first, err := firstKey(ctx, source, j.Prefix+"/")
	return first != "", err
}

func (j *importJob) asOwnKeys() selection {
	from := j.Prefix
	if j.To != "" {
		from = cmp.Or(from, defaultPrefix)
	}
	if j.etcd != nil {
		// kine can list and watch only keys that start with a slash.
		from = cmp.Or(from, "/")
	}
	keys := moving(from, cmp.Or(j.To, from))
	keys.to = j.target.Prefix + keys.to
	return keys
}

func (j *importJob) underTenantsPrefix(ctx context.Context, source Source) (selection, error) {
	own, from := j.target.Prefix, cmp.Or(j.Prefix, defaultPrefix)
	if j.Prefix == "" && j.file.soleTenant() != nil && j.file.Named == j.file.soleTenant().Prefix {
		// The export of a tenant without own keys has that tenant's name in each key.
		from = j.file.Named
	} else if j.Prefix == "" && j.To == "" {
		first, err := firstKey(ctx, source, own)
		if err != nil {
			return selection{}, err
		}
		if first != "" {
			from = own
		}
	}
	switch {
	case j.To != "" && !strings.HasPrefix(j.To, own):
		return selection{}, fmt.Errorf("%s is outside the tenant, whose keys are under %s", j.To, own)
	case j.To != "":
		return moving(from, j.To), nil
	case strings.HasPrefix(from, own):
		return moving(from, from), nil
	}
	part, err := partOfCluster(ctx, source, from)
	if err != nil || part == "" {
		return moving(from, own), err
	}
	served, err := clusters.ServedPrefix(ctx, j.target)
	return moving(from, served+part), err
}

// partOfCluster returns what follows the cluster's prefix in a longer one, such as secrets/ for /registry/secrets/, or else "".
func partOfCluster(ctx context.Context, source Source, prefix string) (string, error) {
	// The root is left out, where a user of a shared etcd may not look.
	for i := 1; i < len(prefix)-1; i++ {
		cluster, part := prefix[:i+1], prefix[i+1:]
		if !strings.HasSuffix(cluster, "/") {
			continue
		}
		// An etcd with only Events has no Namespaces to tell by.
		if cluster == defaultPrefix {
			return part, nil
		}
		for _, key := range kubekeys.BuiltInKeys(cluster) {
			count, err := source.Count(ctx, table.Single(key))
			if count > 0 || err != nil {
				return part, err
			}
		}
	}
	return "", nil
}

// checkLeftOut lets an import leave keys out only if the user has named those that it takes.
func (j *importJob) checkLeftOut(ctx context.Context, source Source) (err error) {
	if j.taken == "" {
		return nil
	}
	j.skipped, err = countSkipped(ctx, source, j.taken)
	var leftOut []string
	if count := int(j.skipped.OutsidePrefix); count > 0 {
		leftOut = append(leftOut, english.Plural(count, "key", "")+" outside "+j.taken)
	}
	if count := int(j.skipped.WithoutSlash); count > 0 {
		leftOut = append(leftOut, english.Plural(count, "key", "")+" with no leading slash")
	}
	switch {
	case j.Prefix == "" && leftOut != nil:
		return fmt.Errorf("the import would leave out %s, which may be other clusters' or needed by this one; "+
			"name the keys to take with --prefix, such as --prefix %s", strings.Join(leftOut, " and "), j.taken)
	case j.Prefix == "":
		return err
	case err != nil:
		j.inform("keys outside %s are not imported, and could not be counted: %v", j.taken, err)
	case leftOut != nil:
		j.inform("the import leaves out %s", strings.Join(leftOut, " and "))
	}
	return nil
}
