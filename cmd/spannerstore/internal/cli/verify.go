package cli

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/verify"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

type verifyReport struct {
	File   string `json:"file"`
	Export bool   `json:"export"`
	// Time is only that of the newest object if the file is no export.
	Time        time.Time      `json:"time,omitzero"`
	Revision    int64          `json:"revision,string"`
	Checksummed bool           `json:"checksummed"`
	Tenants     []engine.Saved `json:"tenants,omitempty"`
	verify.Contents
	// Etcd is nil if there are problems.
	Etcd *verify.EtcdRestore `json:"etcd,omitempty"`

	// brief is for one file of a directory.
	brief bool
}

func (r verifyReport) text() string {
	if r.brief {
		return r.line()
	}
	kind, taken, checksum := "a snapshot of etcd", "not recorded", "none, as in a copy of member/snap/db"
	if !r.Time.IsZero() {
		taken = fmt.Sprintf("not recorded; its newest object is of %s (%s)", r.Time.Format(time.RFC3339), humanize.Time(r.Time))
	}
	if r.Export {
		kind, taken = "an export", fmt.Sprintf("%s (%s)", r.Time.Format(time.RFC3339), humanize.Time(r.Time))
	}
	if r.Checksummed {
		checksum = "matches"
	}
	objects := fmt.Sprintf("%d (%s)", r.Objects, byteSize(r.Bytes))
	if r.OtherValues > 0 {
		objects += fmt.Sprintf(", with %d that no apiserver reads", r.OtherValues)
	}
	facts := columns("File:\t"+r.File+", "+kind, "Time:\t"+taken, fmt.Sprint("Revision:\t", r.Revision), "Checksum:\t"+checksum, "Objects:\t"+objects)
	return facts + r.clusterTable() + savedTenantTable(r.Tenants) + r.keyTable() + "\n" + r.verdict()
}

func (r verifyReport) line() string {
	parts := []string{fmt.Sprintf("%s  %s  %s (%s)", r.Time.Format(time.RFC3339), printable(filepath.Base(r.File)), countObjects(int(r.Objects)), byteSize(r.Bytes))}
	for _, key := range r.EncryptionKeys {
		parts = append(parts, fmt.Sprintf("%d under the key %s with %d decrypted", key.Objects, key.Name, key.Decrypted))
	}
	return strings.Join(parts, ", ") + "\n" + r.problems()
}

func (r verifyReport) problems() string {
	var lines strings.Builder
	for _, problem := range r.Problems {
		lines.WriteString("Problem: " + stored.OneLine(problem) + "\n")
	}
	return lines.String()
}

// directoryReport ends the text of a directory that has no problem. In JSON, each file has its tenant's settings.
type directoryReport struct{ transfer.Directory }

func (r directoryReport) text() string {
	return savedTenantTable(r.Tenants()) + fmt.Sprintf("\nNo problems found in %s.\n", english.Plural(len(r.Files), "file", ""))
}

func (r verifyReport) clusterTable() string {
	if len(r.Clusters) == 0 {
		return ""
	}
	lines := []string{"CLUSTER\tOBJECTS\tSIZE"}
	for _, cluster := range r.Clusters {
		lines = append(lines, fmt.Sprintf("%s\t%d\t%s", printable(cluster.Prefix), cluster.Objects, byteSize(cluster.Bytes)))
	}
	if len(r.Clusters) > 1 {
		return "\n" + columns(lines...)
	}
	resources := []string{"RESOURCE\tOBJECTS"}
	for _, name := range slices.Sorted(maps.Keys(r.Clusters[0].Resources)) {
		resources = append(resources, fmt.Sprintf("%s\t%d", printable(name), r.Clusters[0].Resources[name]))
	}
	return "\n" + columns(lines...) + "\n" + columns(resources...)
}

func (r verifyReport) keyTable() string {
	if len(r.EncryptionKeys) == 0 {
		return "\nNo value is encrypted.\n"
	}
	lines := []string{"ENCRYPTION KEY\tOBJECTS\tDECRYPTED"}
	for _, key := range r.EncryptionKeys {
		lines = append(lines, fmt.Sprintf("%s\t%d\t%d", key.Name, key.Objects, key.Decrypted))
	}
	return "\n" + columns(lines...)
}

func (r verifyReport) verdict() string {
	if r.Etcd == nil {
		return r.problems()
	}
	verdict := "No problems found.\n"
	if slices.ContainsFunc(r.EncryptionKeys, func(key *verify.Key) bool { return key.Decrypted < key.Objects }) {
		verdict = "No problems found, but the encrypted values were not read. --" + encryptionFlag + " checks those too.\n"
	}
	verdict += fmt.Sprintf("\nTo restore it into etcd, stop the apiservers before %s, and run:\n  %s\n", r.Etcd.ValidUntil.Format(time.RFC3339), r.Etcd.Command)
	if r.Oversized > 0 {
		verdict += fmt.Sprintf("Start that etcd with --max-request-bytes=3145728, or it could not change %s.\n", countObjects(int(r.Oversized)))
	}
	return verdict
}

// savedTenantTable is empty if there are none.
func savedTenantTable(tenants []engine.Saved) string {
	if len(tenants) == 0 {
		return ""
	}
	lines := []string{"TENANT\tSTATE\tKEYS\tQUOTA\tWRITE QUOTA"}
	for _, saved := range tenants {
		record := engine.Record{Prefix: saved.Prefix, State: engine.Serving, Settings: saved.Settings, Grant: saved.Grant}
		if saved.Closed {
			record.State = engine.Dropped
		}
		t := settingsOf(record)
		lines = append(lines, strings.Join([]string{t.Name, t.State, t.keys(), showQuota(t.Quota.Bytes, 0, byteSize), showQuota(t.Quota.WritesPerSecond, 0, perSecond)}, "\t"))
	}
	return "\n" + columns(lines...)
}

type verifyCommand struct {
	objectReader
	out    *output
	prefix *keyPrefix
}

func newVerify() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify (FILE | - | DIRECTORY)",
		Short: "Check that a backup would restore, and show what is in it",
		Long: `Check that an export or a snapshot of etcd would restore. It needs no database.

It checks the file's hash, and decodes every object. It prints the time, the
clusters, the counts, the encryption keys that the file needs, and the command
that restores the file into etcd. It exits with 1 if a restore would fail.

A DIRECTORY is one that "export --each-tenant" wrote. --prefix or --tenant checks
only one cluster's objects, as each may have encryption keys of its own.`,
		Example: `  spannerstore verify backup.db.gz
  spannerstore verify backup.db --encryption-provider-config encryption.yaml
  gcloud storage cat gs://backups/cluster.db.gz | spannerstore verify -`,
		Args: takes(1, 1),
	}
	c := &verifyCommand{out: addOutput(cmd, formatText), prefix: addPrefix(cmd, allClusters)}
	c.addEncryption(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := c.load(cmd.Context()); err != nil {
			return err
		}
		if info, err := os.Stat(args[0]); err == nil && info.IsDir() && !isFile(filepath.Join(args[0], "member", "snap", "db")) {
			return c.checkDirectory(cmd, args[0])
		}
		return c.checkFile(cmd, transfer.TenantFile{Path: args[0]})
	}
	return cmd
}

// checkFile takes a file with no tenant for one that is not in a directory.
func (c *verifyCommand) checkFile(cmd *cobra.Command, file transfer.TenantFile) error {
	path := file.Path
	return withBackup(cmd, path, func(backup *transfer.Backup, display progressDisplay) (err error) {
		if err := file.Check(backup); err != nil {
			return err
		}
		prefix := ""
		if namesCluster(cmd) {
			if prefix, err = clusterInFile(cmd, backup, *c.prefix); err != nil {
				return err
			}
		}
		r := verifyReport{File: path, Export: backup.IsExport(), Revision: backup.Revision(), Checksummed: backup.Checksummed(), Tenants: backup.Tenants()}
		r.brief = file.Tenant != ""
		if r.Contents, err = verify.Read(cmd.Context(), backup, prefix, c.keyring, display); err != nil {
			return fmt.Errorf("cannot read %s: %w", path, err)
		}
		display.End()
		if r.Time = backup.Time(); !r.Export {
			r.Time = r.Newest
		}
		if len(r.Problems) == 0 {
			r.Etcd = new(verify.IntoEtcd(backup, path, time.Now()))
		}
		if err := c.out.print(cmd, r); err != nil || r.Etcd != nil {
			return err
		}
		return fmt.Errorf("%s would not restore whole", path)
	})
}

// checkDirectory goes on after a file that fails.
func (c *verifyCommand) checkDirectory(cmd *cobra.Command, path string) error {
	if namesCluster(cmd) {
		return errors.New("a directory has a file for each tenant; name that tenant's file")
	}
	directory, err := transfer.ReadDirectory(path)
	if err != nil {
		return err
	}
	warnIfUnlisted(cmd, directory, path)
	failures := []error{directory.Incomplete}
	for _, file := range directory.Files {
		if failures = append(failures, c.checkFile(cmd, file)); cmd.Context().Err() != nil {
			return cmd.Context().Err()
		}
	}
	if err := errors.Join(failures...); err != nil || c.out.format == formatJSON {
		return err
	}
	return c.out.print(cmd, directoryReport{directory})
}
