package cli

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/options"
)

var writeReference = flag.Bool("write-reference", false, "rewrite docs/reference.md")

const referenceIntroduction = `# Reference

This page is generated from the code by ` + "`make reference`" + `. Each subcommand's ` + "`--help`" + ` adds a description and
examples. [The command](command.md) explains how to name objects and times.
`

func TestReferenceIsCurrent(t *testing.T) {
	const path = "../../../../docs/reference.md"
	if *writeReference {
		require.NoError(t, os.WriteFile(path, []byte(reference()), 0o644))
	}
	page, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, reference(), string(page), "run `make reference`")
}

// reference describes each flag once, however many subcommands have it.
func reference() string {
	root := New()
	commands, users := runnable(root), map[string]int{}
	for _, cmd := range commands {
		cmd.LocalNonPersistentFlags().VisitAll(func(f *pflag.Flag) { users[describeFlag(f)]++ })
	}
	var shared []string
	var page, subcommands strings.Builder
	for _, cmd := range commands {
		var names, own []string
		cmd.LocalNonPersistentFlags().VisitAll(func(f *pflag.Flag) {
			// The --prefix of import and export has a default of its own.
			if line := describeFlag(f); users[line] > 1 && f.DefValue != "/" {
				names, shared = append(names, "`--"+f.Name+"`"), append(shared, line)
			} else {
				own = append(own, line)
			}
		})
		fmt.Fprintf(&subcommands, "\n### %s\n\n%s: `%s`.", strings.TrimPrefix(cmd.CommandPath(), "spannerstore "), cmd.Short, strings.TrimSuffix(cmd.UseLine(), " [flags]"))
		if names != nil {
			fmt.Fprintf(&subcommands, " It takes %s.", strings.Join(names, ", "))
		}
		subcommands.WriteString(strings.TrimRight("\n\n"+strings.Join(own, ""), "\n") + "\n")
	}
	slices.Sort(shared)

	page.WriteString(referenceIntroduction + "\n## Flags of the apiserver\n\n")
	server := pflag.NewFlagSet("", pflag.ContinueOnError)
	options.New(nil).AddFlags(server)
	server.VisitAll(func(f *pflag.Flag) { page.WriteString(describeFlag(f)) })
	page.WriteString("\n## Flags of every subcommand\n\n")
	var asServer []string
	root.PersistentFlags().VisitAll(func(f *pflag.Flag) {
		if server.Lookup(f.Name) != nil {
			asServer = append(asServer, "`--"+f.Name+"`")
		} else {
			page.WriteString(describeFlag(f))
		}
	})
	fmt.Fprintf(&page, "- %s: as for the apiserver\n", strings.Join(asServer, ", "))
	return page.String() + "\n## Flags of several subcommands\n\n" + strings.Join(slices.Compact(shared), "") + "\n## Subcommands\n" + subcommands.String()
}

func runnable(parent *cobra.Command) (found []*cobra.Command) {
	for _, cmd := range parent.Commands() {
		if cmd.HasSubCommands() {
			found = append(found, runnable(cmd)...)
		} else {
			found = append(found, cmd)
		}
	}
	return found
}

func describeFlag(f *pflag.Flag) string {
	name := "`--" + f.Name + "`"
	if f.Shorthand != "" {
		name += ", `-" + f.Shorthand + "`"
	}
	_, usage := pflag.UnquoteUsage(f)
	if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, f.DefValue) && !strings.Contains(usage, "(default") {
		usage += " (default " + f.DefValue + ")"
	}
	return "- " + name + ": " + usage + "\n"
}
