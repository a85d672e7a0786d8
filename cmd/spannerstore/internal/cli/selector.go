package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/transfer"
)

const (
	encryptionFlag = "encryption-provider-config"
	// completionTimeout keeps an unreachable database from freezing the shell.
	completionTimeout = 5 * time.Second
)

// selector is the flags with which a command names objects, and looks into them.
type selector struct {
	*globals
	prefix        *keyPrefix
	namespace     string
	allNamespaces bool
	// from is how far back the command looks, if it does.
	from *timeFlag
	// file is what --from names.
	file                  string
	withDiff, showSecrets bool
	objectReader

	// mayBeAbsent means that the cluster need not exist yet.
	mayBeAbsent bool
	// wholeCluster means that --prefix must be that of a whole cluster, even if the argument is a key.
	wholeCluster bool
}

func addSelector(cmd *cobra.Command, g *globals) *selector {
	s := &selector{globals: g, prefix: addPrefix(cmd, defaultCluster), from: &timeFlag{}}
	cmd.Flags().StringVarP(&s.namespace, "namespace", "n", "", "the namespace")
	cmd.ValidArgsFunction = s.complete
	return s
}

// addListSelector is for a command that can cover many objects.
func addListSelector(cmd *cobra.Command, g *globals) *selector {
	s := addSelector(cmd, g)
	cmd.Flags().BoolVarP(&s.allNamespaces, "all-namespaces", "A", false, "every namespace")
	cmd.MarkFlagsMutuallyExclusive("namespace", "all-namespaces")
	return s
}

func (s *selector) addShowSecrets(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&s.showSecrets, "show-secrets", false, "do not hide the values of Secrets")
}

func (s *selector) addDiff(cmd *cobra.Command, usage string) {
	cmd.Flags().BoolVar(&s.withDiff, "diff", false, usage)
	s.addEncryption(cmd)
	s.addShowSecrets(cmd)
}

// objectReader is the flag that lets a command decrypt values.
type objectReader struct {
	encryptionFile string
	// keyring is nil until load, and without the file.
	keyring *stored.Keyring
}

func (r *objectReader) addEncryption(cmd *cobra.Command) {
	cmd.Flags().StringVar(&r.encryptionFile, encryptionFlag, "", "the apiservers' `file` of this name, to read encrypted values with")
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

// withSelection opens the database or the file, and runs use on what the flags and args name.
func (s *selector) withSelection(cmd *cobra.Command, args []string, use func(*objects.Selection) error) error {
	run := func(selected *objects.Selection, err error) error {
		if err != nil {
			return err
		}
		return use(selected)
	}
	if cmd.Flags().Changed(fromFlag) {
		return withBackup(cmd, s.file, func(backup *transfer.Backup, _ progressDisplay) error {
			return run(s.selectInFile(cmd, backup, args))
		})
	}
	return s.withEngine(cmd.Context(), func(database *engine.Engine) error {
		return adviseEarliest(cmd, args, run(s.selectIn(cmd, database, args)))
	})
}

func (s *selector) selectIn(cmd *cobra.Command, database *engine.Engine, args []string) (*objects.Selection, error) {
	found, err := locate(cmd, database, *s.prefix, false)
	if err != nil {
		return nil, err
	}
	return s.selectAt(cmd, database, found, args)
}

func (s *selector) selectAt(cmd *cobra.Command, database *engine.Engine, found place, args []string) (_ *objects.Selection, err error) {
	query := objects.Query{
		Prefix: found.prefix.String(), Args: args, Namespace: s.namespace, AllNamespaces: s.allNamespaces,
		From: s.from.locate, Keyring: s.keyring.In(found.keyspace()),
	}
	if query.Key() != "" {
		if query.Args[0], err = found.storedKey(query.Key()); err != nil {
			return nil, err
		}
	}
	cluster, err := s.inspect(cmd, database, query)
	if err != nil {
		return nil, err
	}
	return objects.Select(cmd.Context(), cluster, query)
}

// diff is empty unless it was asked for.
func (s *selector) diff(before, after *stored.Object) string {
	if !s.withDiff {
		return ""
	}
	text, err := stored.Diff(before, after, s.showSecrets)
	if err != nil {
		return fmt.Sprintf("(no diff: %s)\n", stored.OneLine(err.Error()))
	}
	return text
}

// complete offers the resources that have objects now. The shell shows no errors, so it drops them.
func (s *selector) complete(cmd *cobra.Command, args []string, typed string) (names []cobra.Completion, _ cobra.ShellCompDirective) {
	if len(args) > 0 || s.file == "-" {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	cmd.SetContext(ctx)
	present := selector{globals: s.globals, prefix: s.prefix, file: s.file, from: &timeFlag{}, mayBeAbsent: true}
	_ = present.withSelection(cmd, nil, func(selected *objects.Selection) error {
		resources, err := selected.Resources(ctx)
		for _, resource := range resources {
			if strings.HasPrefix(resource.Name, typed) {
				names = append(names, resource.Name)
			}
		}
		return err
	})
	return names, cobra.ShellCompDirectiveNoFileComp
}
