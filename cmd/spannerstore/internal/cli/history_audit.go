package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/incident"
)

// readAuditLogs returns nil if no file is given. It says what they cover, since a missing user looks the same whatever its cause.
func readAuditLogs(cmd *cobra.Command, patterns []string, since time.Time) (*incident.AuditLog, error) {
	if len(patterns) == 0 {
		return nil, nil
	}
	log := incident.NewAuditLog(since)
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern) // What is no pattern, or matches nothing, is taken for a name.
		if len(paths) == 0 {
			paths = []string{pattern}
		}
		for _, path := range paths {
			if err := readAuditLog(cmd, log, path); err != nil {
				return nil, fmt.Errorf("cannot read the audit log %s: %w", printable(path), err)
			}
		}
	}
	if log.Last.Before(since) {
		cmd.PrintErrln("The audit log has no event in this period. Give the files of every apiserver, rotated ones too.")
	} else {
		cmd.PrintErrf("The audit log covers %s to %s.\n", log.First.UTC().Format(time.RFC3339), log.Last.UTC().Format(time.RFC3339))
	}
	return log, nil
}

func readAuditLog(cmd *cobra.Command, log *incident.AuditLog, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	damaged, err := log.Read(file)
	if err == nil && damaged > 0 {
		cmd.PrintErrf("Left out of %s: %s, cut off or not an audit event.\n", printable(path), english.Plural(damaged, "line", ""))
	}
	return err
}

// looksLikeFile tells that a shell has expanded a pattern into arguments, which would otherwise pass for a key.
func looksLikeFile(argument string) bool {
	info, err := os.Stat(argument)
	return err == nil && info.Mode().IsRegular()
}
