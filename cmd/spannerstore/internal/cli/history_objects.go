package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

const (
	encryptionFlag  = "encryption-provider-config"
	showSecretsFlag = "show-secrets"
)

func addShowSecrets(cmd *cobra.Command, show *bool) {
	cmd.Flags().BoolVar(show, showSecretsFlag, false, "do not hide the values of Secrets")
}

// objectReader is the flags with which history and restore look into values.
type objectReader struct {
	withDiff, showSecrets bool
	encryptionFile        string
	// keyring is nil until load, and without the file.
	keyring *stored.Keyring
}

func addObjectReader(cmd *cobra.Command, diffUsage string) *objectReader {
	r := &objectReader{}
	cmd.Flags().BoolVar(&r.withDiff, "diff", false, diffUsage)
	addShowSecrets(cmd, &r.showSecrets)
	cmd.Flags().StringVar(&r.encryptionFile, encryptionFlag, "", "the apiservers' `file` of this name, to read encrypted values with")
	return r
}

// load connects to any KMS plugins until ctx ends.
func (r *objectReader) load(ctx context.Context) (err error) {
	if r.encryptionFile == "" {
		return nil
	}
	if r.keyring, err = stored.LoadKeyring(ctx, r.encryptionFile); err != nil {
		return fmt.Errorf("--%s needs the EncryptionConfiguration that the apiservers use: %w", encryptionFlag, err)
	}
	return nil
}

// diff is empty unless it was asked for.
func (r *objectReader) diff(before, after *stored.Object) string {
	if !r.withDiff {
		return ""
	}
	text, err := stored.Diff(before, after, r.showSecrets)
	if err != nil {
		return fmt.Sprintf("(no diff: %s)\n", stored.OneLine(err.Error()))
	}
	return text
}

// restoreCommandLine returns the start of a restore that goes back to a revision, on the cluster that cmd is working on.
func restoreCommandLine(cmd *cobra.Command, at revision.Revision) string {
	words := []string{"spannerstore restore --at", fmt.Sprint(int64(at))}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if flag.Name == "prefix" || flag.Name == tenantFlag || flag.Name == encryptionFlag || cmd.InheritedFlags().Lookup(flag.Name) != nil {
			words = append(words, "--"+flag.Name+"="+stored.ShellWord(flag.Value.String()))
		}
	})
	return strings.Join(words, " ")
}
