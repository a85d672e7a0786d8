package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/table"
)

// completionTimeout keeps an unreachable database from freezing the shell.
const completionTimeout = 5 * time.Second

// selector turns kubectl's way of naming objects into keys. An argument that
// starts with a slash is a key, or the start of keys, already.
type selector struct {
	*globals
	prefix    *keyPrefix
	namespace string
}

func addSelector(cmd *cobra.Command, g *globals) *selector {
	s := &selector{globals: g, prefix: addPrefix(cmd, defaultCluster)}
	cmd.Flags().StringVarP(&s.namespace, "namespace", "n", "", "the namespace")
	cmd.ValidArgsFunction = s.complete
	return s
}

func isKey(argument string) bool { return strings.HasPrefix(argument, "/") }

var errNamespaceUnused = errors.New("--namespace goes with a resource; a key has its namespace in it")

// keysOf returns the start of the keys that args select: all of the cluster's if
// there are none, and those of every namespace unless one is given.
func (s *selector) keysOf(ctx context.Context, database *kv.Snapshot, args []string) (string, error) {
	if len(args) == 0 || isKey(args[0]) {
		if s.namespace != "" {
			return "", errNamespaceUnused
		}
		return append(args, s.prefix.String())[0], nil
	}
	known, err := knownResources(ctx, database, s.prefix.String())
	if err != nil {
		return "", err
	}
	resource, err := findResource(args[0], known)
	if err != nil {
		return "", err
	}
	start := s.prefix.String() + resource.Path + "/"
	if s.namespace != "" {
		start += s.namespace + "/"
	}
	return start, nil
}

// object returns the one object that args name: KEY, RESOURCE NAME or RESOURCE/NAME.
func (s *selector) object(ctx context.Context, store *kv.Store, args []string) (*table.Row, error) {
	if len(args) == 1 && !isKey(args[0]) {
		args = strings.SplitN(args[0], "/", 2)
	}
	if isKey(args[0]) != (len(args) == 1) {
		return nil, errors.New("name one object, as RESOURCE NAME or by its whole key")
	}
	database, err := store.Latest(ctx)
	if err != nil {
		return nil, err
	}
	start, err := s.keysOf(ctx, database, args[:1])
	if err != nil {
		return nil, err
	}
	candidates := []string{start}
	if len(args) == 2 {
		name := strings.TrimSpace(args[1])
		candidates = []string{start + name}
		// Keys do not say whether a resource has namespaces.
		if s.namespace == "" {
			candidates = append(candidates, start+"default/"+name)
		}
	}
	for _, key := range candidates {
		if row, err := store.Get(ctx, key); row != nil || err != nil {
			return row, err
		}
	}
	return nil, fmt.Errorf("there is no object at %s; `spannerstore ls` shows what there is", strings.Join(candidates, " or "))
}

// complete offers the resources that have objects. The shell shows no errors, so it drops them.
func (s *selector) complete(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	var names []cobra.Completion
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	_ = s.withStore(ctx, func(store *kv.Store) error {
		database, err := store.Latest(ctx)
		if err != nil {
			return err
		}
		resources, err := storedResources(ctx, database, s.prefix.String())
		for _, resource := range resources {
			if strings.HasPrefix(resource.Name, typed) {
				names = append(names, resource.Name)
			}
		}
		return err
	})
	return names, cobra.ShellCompDirectiveNoFileComp
}
