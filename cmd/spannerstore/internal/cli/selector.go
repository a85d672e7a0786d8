package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
)

// completionTimeout keeps an unreachable database from freezing the shell.
const completionTimeout = 5 * time.Second

const defaultNamespace = "default"

// selector turns kubectl's way of naming objects into keys. An argument that
// starts with a slash is a key, or the start of keys, already. The names of
// objects and namespaces are exact: one may differ from another by a space.
type selector struct {
	*globals
	prefix        *keyPrefix
	namespace     string
	allNamespaces bool
	// from is how far back the command looks, if it does.
	from *timeFlag
	// keysInPrefix means that a key, too, must be under --prefix.
	keysInPrefix bool
	// objects is nil unless the command decrypts values.
	objects *objectReader
	// engine is nil until resolve.
	engine *engine.Engine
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

func isKey(argument string) bool { return strings.HasPrefix(argument, "/") }

var (
	errNamespaceUnused = errors.New("--namespace goes with a resource; a key has its namespace in it")
	errNotOneObject    = errors.New("name one object, as RESOURCE NAME or by its whole key")
)

// target is what the arguments name.
type target struct {
	// key is set if they are a key, and resource if they start with one. Without arguments neither is.
	key      string
	resource *stored.Definition
	// name is nil if they name no object.
	name *string
	// start begins every key that they can mean, given the namespace.
	start string
}

// withTarget runs use on the cluster that --prefix names, or on the directory of a key, with the target of args.
func (s *selector) withTarget(cmd *cobra.Command, args []string, use func(*engine.Inspection, target) error) error {
	ctx := cmd.Context()
	return s.withEngine(ctx, func(database *engine.Engine) error {
		if err := s.resolve(cmd, database, args); err != nil {
			return err
		}
		cluster, err := s.inspect(cmd, database, args)
		if err != nil {
			return err
		}
		named, err := s.targetOf(ctx, cluster.Past, args)
		if err != nil {
			return err
		}
		return use(cluster, named)
	})
}

// resolve turns the prefix, and a key among args, into what is stored.
func (s *selector) resolve(cmd *cobra.Command, database *engine.Engine, args []string) error {
	found, err := locate(cmd, database, *s.prefix, false)
	if err != nil {
		return err
	}
	// The flag itself stays as it was typed, for the commands that are printed.
	s.prefix = &found.prefix
	s.engine = database
	if s.objects != nil && s.objects.keyring != nil {
		s.objects.keyring.Keyspace = found.keyspace()
	}
	if len(args) > 0 && isKey(args[0]) {
		args[0], err = found.storedKey(args[0])
	}
	return err
}

// targetOf takes nothing, KEY, RESOURCE, RESOURCE NAME or RESOURCE/NAME.
func (s *selector) targetOf(ctx context.Context, past *history.Past, args []string) (target, error) {
	switch {
	case len(args) == 0:
		return target{start: s.prefix.String()}, nil
	case isKey(args[0]) && len(args) > 1:
		return target{}, errNotOneObject
	case isKey(args[0]) && s.namespace != "":
		return target{}, errNamespaceUnused
	case isKey(args[0]):
		return target{key: args[0], start: args[0]}, nil
	case len(args) == 1:
		args = strings.SplitN(args[0], "/", 2)
	}
	resource, err := s.findResource(ctx, past, args[0])
	if err != nil {
		return target{}, err
	}
	named := target{resource: &resource, start: s.prefix.String() + resource.Path + "/"}
	// As with kubectl, a namespace says nothing of a resource that has none.
	if s.namespace != "" && !resource.ClusterScoped {
		named.start += s.namespace + "/"
	}
	if len(args) == 2 {
		named.name = &args[1]
	}
	if named.name != nil && s.allNamespaces && !resource.ClusterScoped {
		return target{}, errors.New("a name goes with one namespace, not with --all-namespaces")
	}
	return named, nil
}

func (s *selector) findResource(ctx context.Context, past *history.Past, typed string) (stored.Definition, error) {
	// A cluster's definitions can take hundreds of megabytes.
	if resource, err := stored.BuiltIn().Find(typed); err == nil && resource.Claims(typed) {
		return resource, nil
	}
	catalog, err := s.readCatalog(ctx, past.Present)
	if err != nil {
		return stored.Definition{}, err
	}
	resource, err := catalog.Find(typed)
	if !errors.Is(err, stored.ErrUnknownResource) || !s.from.given() {
		return resource, err
	}
	if streamErr := s.addDeletedDefinitions(ctx, catalog, past); streamErr != nil {
		return resource, errors.Join(err, streamErr)
	}
	return catalog.Find(typed)
}

// listed returns the start of the keys that ls and watch cover: those of every namespace unless one is given.
func (s *selector) listed(named target) (string, error) {
	switch {
	case named.name != nil:
		return "", errors.New("name a resource without an object; `spannerstore get` and `spannerstore history` take one")
	case named.resource == nil && s.namespace != "":
		return "", errNamespaceUnused
	}
	return named.start, nil
}

// inDefaultNamespace returns the start of a resource's keys where no namespace means the default one.
func (s *selector) inDefaultNamespace(named target) string {
	if s.namespace != "" || s.allNamespaces || named.resource.ClusterScoped {
		return named.start
	}
	return named.start + defaultNamespace + "/"
}

// objectKeys returns where the one object that is named may be, or nothing if none is named.
func (s *selector) objectKeys(named target) []string {
	switch {
	case named.key != "":
		return []string{named.key}
	case named.name == nil:
		return nil
	case s.inDefaultNamespace(named) == named.start:
		return []string{named.start + *named.name}
	}
	// A definition that is encrypted does not say whether its resource has namespaces.
	return []string{named.start + *named.name, s.inDefaultNamespace(named) + *named.name}
}

// stateOf returns keys as they are at the command's time or now. The caller closes it.
func (s *selector) stateOf(ctx context.Context, past *history.Past, keys func(string) bool) (*history.State, error) {
	if !s.from.given() {
		return past.Current(keys), nil
	}
	return past.StateAt(ctx, s.from.locate(past.Now()), keys)
}

// object returns the one object that is named.
func (s *selector) object(ctx context.Context, past *history.Past, named target) (*table.Row, error) {
	keys := s.objectKeys(named)
	if keys == nil {
		return nil, errNotOneObject
	}
	state, err := s.stateOf(ctx, past, s.selection(named).contains)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	var tried []string
	for _, key := range keys {
		switch row, err := state.Get(ctx, key); {
		case err != nil:
			return nil, err
		case row != nil && row.Unknown:
			return nil, fmt.Errorf("%s: %w", printable(key), errEditedWithSQL)
		case row != nil:
			return &row.Row, nil
		}
		tried = append(tried, printable(key))
	}
	if s.from.given() {
		return nil, fmt.Errorf("there was no object at %s then; `spannerstore history` shows when there was", strings.Join(tried, " or "))
	}
	return nil, fmt.Errorf("there is no object at %s; `spannerstore ls` shows what there is", strings.Join(tried, " or "))
}

var errEditedWithSQL = errors.New("its next change was made with SQL, so its value is known only within version retention")

// selection is the keys that history and restore cover.
type selection struct {
	// within bounds the keys that contains accepts.
	within   table.Range
	contains func(key string) bool
}

// selection takes a key as the start of keys only if it ends in a slash, and a
// namespace without a resource as all that is in it, with the Namespace itself.
func (s *selector) selection(named target) selection {
	if keys := s.objectKeys(named); keys != nil && !strings.HasSuffix(named.key, "/") {
		first, last := min(keys[0], keys[len(keys)-1]), max(keys[0], keys[len(keys)-1])
		return selection{table.Range{Start: first, End: table.Single(last).End}, func(key string) bool { return key == first || key == last }}
	}
	within := table.Prefix(named.start)
	if named.resource != nil || s.namespace == "" {
		return selection{within, within.Contains}
	}
	return selection{within, func(key string) bool {
		if !within.Contains(key) {
			return false
		}
		at := stored.Locate(key[len(named.start):])
		return at.Namespace == s.namespace || at.Resource == stored.Namespaces && at.Name == s.namespace
	}}
}

// complete offers the resources that have objects. The shell shows no errors, so it drops them.
func (s *selector) complete(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	var names []cobra.Completion
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	_ = s.withEngine(ctx, func(database *engine.Engine) error {
		cmd.SetContext(ctx)
		if err := s.resolve(cmd, database, nil); err != nil {
			return err
		}
		cluster, err := database.Inspect(ctx, s.prefix.String())
		if err != nil {
			return err
		}
		resources, err := storedResources(ctx, cluster.Present, cluster.Prefix)
		for _, resource := range resources {
			if strings.HasPrefix(resource.Name, typed) {
				names = append(names, resource.Name)
			}
		}
		return err
	})
	return names, cobra.ShellCompDirectiveNoFileComp
}
