package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
)

// This file writes the command lines that messages advise.

// givenFlags returns the words for those of a command's flags that the user gave, and that are wanted.
func givenFlags(cmd *cobra.Command, wanted func(name string) bool) (words []string) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		values := []string{flag.Value.String()}
		if list, repeated := flag.Value.(pflag.SliceValue); repeated {
			values = list.GetSlice()
		}
		for _, value := range values {
			switch {
			case !wanted(flag.Name):
			case value == flag.NoOptDefVal && value != "":
				words = append(words, "--"+flag.Name)
			default:
				words = append(words, "--"+flag.Name+"="+stored.ShellWord(value))
			}
		}
	})
	return words
}

// clusterFlags returns those that lead to the cluster that a command is working on, and any others that are named.
func clusterFlags(cmd *cobra.Command, others ...string) []string {
	return givenFlags(cmd, func(name string) bool {
		return slices.Contains(append(others, "prefix", tenantFlag, encryptionFlag), name) || cmd.InheritedFlags().Lookup(name) != nil
	})
}

// adviseEarliest adds, to the refusal of a time before the history, the same command with a time that works.
// That command only shows a restore's plan, since the earliest time may be one at which nothing existed.
func adviseEarliest(cmd *cobra.Command, args []string, err error) error {
	refusal, tooEarly := errors.AsType[*history.OutOfReachError](err)
	if !tooEarly {
		return err
	}
	timeFlag := "at"
	if cmd.Flags().Lookup(timeFlag) == nil {
		timeFlag = "since"
	}
	words := []string{"spannerstore", cmd.Name(), "--" + timeFlag, refusal.Earliest.Format(time.RFC3339Nano)}
	for _, arg := range args {
		words = append(words, stored.ShellWord(arg))
	}
	words = append(words, givenFlags(cmd, func(name string) bool { return !slices.Contains([]string{timeFlag, "yes", "prune", "dry-run"}, name) })...)
	if cmd.Flags().Lookup("dry-run") == nil {
		return fmt.Errorf("%w\nThis goes back as far as it can: %s", err, strings.Join(words, " "))
	}
	summary := append([]string{"spannerstore history --summary --since", refusal.Earliest.Format(time.RFC3339Nano)}, clusterFlags(cmd, "namespace")...)
	return fmt.Errorf("%w\nThis lists what has been done since, and how to undo each: %s\nThis shows the plan for going back that far: %s --dry-run",
		err, strings.Join(summary, " "), strings.Join(words, " "))
}
