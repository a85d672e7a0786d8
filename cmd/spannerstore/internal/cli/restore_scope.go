package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// scope returns the objects that the arguments and the manifests name, in the cluster that base has.
func (c *restoreCommand) scope(s session, base *objects.Selection, found place, args []string) (*objects.Scope, error) {
	scope := &objects.Scope{}
	if len(c.manifests) > 0 {
		return scope, c.eachManifest(s, func(m stored.Manifest) error { return scope.AddManifest(s.Context(), base, m, c.namespace) })
	}
	queries, err := objects.SplitArguments(args)
	if err != nil {
		return nil, err
	}
	for _, query := range queries {
		namespace := c.namespace
		if key := (objects.Query{Args: query}).Key(); key != "" {
			if query[0], err = found.storedKey(key); err != nil {
				return nil, err
			}
			if !strings.HasPrefix(query[0], base.Prefix) {
				return nil, errOutsideCluster(query[0], base.Prefix)
			}
			if len(queries) > 1 {
				namespace = ""
			}
		}
		if err := scope.Add(s.Context(), base, query, namespace); err != nil {
			return nil, err
		}
	}
	for _, part := range scope.Wide {
		switch {
		case part.LacksNamespace():
			return nil, fmt.Errorf("say which %s to restore: -n NAMESPACE, or -A for every namespace", printable(part.Resource.Name))
		case c.force:
			return nil, errors.New("--force is for objects that you name, as in `restore cm settings -n shop --force`")
		}
	}
	return scope, nil
}

func (c *restoreCommand) eachManifest(s session, add func(stored.Manifest) error) error {
	count := 0
	read := func(name string, file io.Reader) error {
		manifests, err := stored.ReadManifests(file)
		for i := 0; err == nil && i < len(manifests); i++ {
			err = add(manifests[i])
			count++
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	}
	for _, given := range c.manifests {
		var err error
		switch {
		case given == "-":
			err = read("standard input", s.InOrStdin())
		case strings.Contains(given, "://"):
			err = fmt.Errorf("%s is a URL; download it, or pipe it in with -f -", given)
		default:
			err = c.eachManifestFile(given, read)
		}
		if err != nil {
			return err
		}
	}
	if count == 0 {
		return fmt.Errorf("there are no manifests in %s", strings.Join(c.manifests, ", "))
	}
	return nil
}

// eachManifestFile takes a file of any name, and those in a directory that kubectl would.
func (c *restoreCommand) eachManifestFile(given string, read func(string, io.Reader) error) error {
	if info, err := os.Stat(given); err == nil && info.IsDir() {
		// The slash makes the walk follow a link to the directory.
		given = filepath.Clean(given) + "/"
	}
	return filepath.WalkDir(given, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != given && !c.recursive:
			return fs.SkipDir
		case entry.IsDir(), path != given && !slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path)):
			return nil
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		return read(path, file)
	})
}

// checkMissing fails for a mistyped name. An object of a manifest may be one that the apiserver refused, so it is enough that others existed.
func (c *restoreCommand) checkMissing(s session, plan *restore.Plan, named int) error {
	for _, at := range plan.Missing {
		absence := at.Arguments() + " has not existed at or since that time"
		advice := fmt.Sprintf("check the name with `spannerstore ls %s`, or find when it existed with `spannerstore history --since 1d`", stored.ShellWord(at.Resource.Name))
		if s.Flags().Changed(fromFlag) {
			absence, advice = at.Arguments()+" is in neither the file nor the cluster", "`spannerstore ls --from FILE` shows what the file has"
		}
		if len(c.manifests) == 0 || len(plan.Missing) == named {
			return errors.New(absence + "; " + advice)
		}
		s.PrintErrf("Warning: %s.\n", absence)
	}
	return nil
}
