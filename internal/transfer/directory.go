package transfer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
)

// TenantListName is the file that describes a directory with an export of each tenant.
const TenantListName = "tenants.json"

// tenantList is that file. Its JSON is part of the export's format.
type tenantList struct {
	// Complete is false from the start of an export until every file has been written.
	Complete bool `json:"complete"`
	// Files has the time of each, by its name. It leaves out any that an earlier export left in the directory.
	Files map[string]time.Time `json:"files"`
	// Records include those of the tenants and the dropped clusters that have no file.
	Records []engine.Saved `json:"records"`
}

func (l tenantList) write(directory string) error {
	return replaceFile(filepath.Join(directory, TenantListName), func(out io.Writer) error { return json.NewEncoder(out).Encode(l) }, nil)
}

// BeginDirectory makes a directory for an export of each tenant, which counts as incomplete until FinishDirectory.
func BeginDirectory(directory string) error {
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	return tenantList{}.write(directory)
}

// FinishDirectory lists the files that an export has written, and the records as they were at a time, or now if that is zero.
func FinishDirectory(ctx context.Context, database *engine.Engine, directory string, files map[string]time.Time, at time.Time) error {
	all, err := inspectAt(ctx, database, "/", at)
	if err != nil {
		return err
	}
	return tenantList{Complete: true, Files: files, Records: savedRecords(all)}.write(directory)
}

// Directory is what an export of each tenant has left.
type Directory struct {
	Files []TenantFile
	// Unlisted means that it has no list, as an earlier release wrote none.
	Unlisted bool
	// Incomplete says what it lacks, or is nil.
	Incomplete error

	records []engine.Saved
	// unfinished means that the export which wrote it failed, or is still running.
	unfinished bool
}

// TenantFile is the export of the keys with one first segment.
type TenantFile struct {
	Tenant, Path string
	// taken is zero unless the directory's list has the file.
	taken time.Time
}

// Check refuses another tenant's file, or another export's, under this one's name.
func (f TenantFile) Check(backup *Backup) error {
	if !f.taken.IsZero() && !f.taken.Equal(backup.Time()) {
		return fmt.Errorf("%s is not the file that this export wrote; put that back, or import this one by itself with --tenant", f.Path)
	}
	return nil
}

// tenantOfFile returns "" for a name that no export has.
func tenantOfFile(name string) string {
	tenant, isExport := strings.CutSuffix(strings.TrimSuffix(name, ".gz"), ".db")
	if !isExport || engine.CheckTenantName(tenant) != nil {
		return ""
	}
	return tenant
}

// ReadDirectory finds the files of an export of each tenant. It does not open them.
func ReadDirectory(directory string) (d Directory, _ error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return d, err
	}
	list, err := readTenantList(directory)
	d.Unlisted, d.records = errors.Is(err, fs.ErrNotExist), list.Records
	if err != nil && !d.Unlisted {
		return d, err
	}
	// Somebody may have unpacked a listed file, or packed it.
	taken := map[string]time.Time{}
	for name, at := range list.Files {
		taken[tenantOfFile(name)] = at
	}
	missing := slices.Sorted(maps.Keys(taken))
	for _, entry := range entries {
		tenant := tenantOfFile(entry.Name())
		file := TenantFile{tenant, filepath.Join(directory, entry.Name()), taken[tenant]}
		earlier := slices.IndexFunc(d.Files, func(other TenantFile) bool { return other.Tenant == tenant })
		switch {
		case tenant == "", list.Complete && file.taken.IsZero():
		case earlier < 0:
			d.Files = append(d.Files, file)
			missing = slices.DeleteFunc(missing, func(name string) bool { return name == tenant })
		case !list.Complete:
			return d, fmt.Errorf("%s and %s are both of one tenant; move one of them away", d.Files[earlier].Path, file.Path)
		case !list.Files[entry.Name()].IsZero():
			d.Files[earlier] = file
		}
	}
	switch {
	case len(missing) > 0:
		d.Incomplete = fmt.Errorf("%s lacks the files of these tenants: %s", directory, listed(missing))
	case !list.Complete && !d.Unlisted:
		d.unfinished = true
		d.Incomplete = fmt.Errorf("the export to %s did not finish, so some tenants may have no file, or an older one", directory)
	case d.Unlisted && len(d.Files) == 0:
		return d, fmt.Errorf("%s has no files named like TENANT.db or TENANT.db.gz; name the directory that one run of `export --each-tenant` wrote", directory)
	}
	return d, nil
}

func readTenantList(directory string) (list tenantList, _ error) {
	path := filepath.Join(directory, TenantListName)
	text, err := os.ReadFile(path)
	if err != nil {
		return list, err
	}
	err = json.Unmarshal(text, &list)
	for _, saved := range list.Records {
		err = errors.Join(err, saved.Check())
	}
	if err != nil {
		return tenantList{}, fmt.Errorf("%s is damaged; copy it again, or remove it to do without the tenants that have no keys: %w", path, err)
	}
	return list, nil
}

// Tenants returns the settings of all, whether or not they have a file.
func (d Directory) Tenants() []engine.Saved { return tenantsAmong(d.records) }

func tenantsAmong(records []engine.Saved) []engine.Saved {
	return slices.DeleteFunc(slices.Clone(records), func(saved engine.Saved) bool { return !saved.Tenant })
}

// ImportRecords stores the settings of the tenants that have no file, and keeps dropped clusters closed.
// It leaves alone any prefix that is in use here, and returns the others. With dryRun it writes nothing.
func (d Directory) ImportRecords(ctx context.Context, database *engine.Engine, dryRun bool) (taken []engine.Saved, _ error) {
	for _, saved := range d.records {
		hasFile := func(file TenantFile) bool { return strings.HasPrefix(saved.Prefix, "/"+file.Tenant+"/") }
		if slices.ContainsFunc(d.Files, hasFile) || !saved.Tenant && !saved.Closed {
			continue
		}
		there, err := database.Inspect(ctx, saved.Prefix)
		if err != nil {
			return taken, err
		}
		exists, err := clusters.Exists(ctx, there)
		if err == nil && !exists && !dryRun {
			err = there.TakeSaved(ctx, saved)
		}
		if err != nil {
			return taken, err
		}
		if !exists {
			taken = append(taken, saved)
		}
	}
	return taken, nil
}
