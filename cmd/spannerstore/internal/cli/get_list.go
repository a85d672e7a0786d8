package cli

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/table"
)

// listSyntax is the text around the items of a List, so that each can be printed as it is read.
type listSyntax struct {
	open, first, next, indent, closeEmpty, close string
}

var listSyntaxes = map[format]listSyntax{
	formatYAML: {open: "apiVersion: v1\nkind: List\nitems:", first: "\n- ", next: "\n- ", indent: "\n  ", closeEmpty: " []\n", close: "\n"},
	formatJSON: {
		open:  "{\n    \"apiVersion\": \"v1\",\n    \"kind\": \"List\",\n    \"items\": [",
		first: "\n        ", next: ",\n        ", indent: "\n        ", closeEmpty: "]\n}\n", close: "\n    ]\n}\n",
	},
}

// printList prints the objects under start that can be decoded, and then fails if any could not.
func printList(cmd *cobra.Command, selector *selector, past *history.Past, start string, as format, showSecrets bool) error {
	syntax, known := listSyntaxes[as]
	if !known {
		return errors.New("-o raw prints one object; give its name")
	}
	before, end := syntax.open+syntax.first, syntax.open+syntax.closeEmpty
	printed, undecoded, hidden := 0, 0, 0
	err := selector.eachRow(cmd, past, start, func(row table.Row) error {
		object, err := decodeAt(row.Value, row.Revision)
		if err != nil {
			undecoded++
			cmd.PrintErrf("Warning: %s is left out: %v.\n", printable(row.Key), err)
			return nil
		}
		if !showSecrets && stored.HideSecrets(object) {
			hidden++
		}
		item, err := render(object, as)
		if err != nil {
			return err
		}
		_, err = io.WriteString(cmd.OutOrStdout(), before+strings.ReplaceAll(strings.TrimSuffix(string(item), "\n"), "\n", syntax.indent))
		printed, before, end = printed+1, syntax.next, syntax.close
		return err
	})
	if err != nil {
		return err
	}
	if _, err := io.WriteString(cmd.OutOrStdout(), end); err != nil {
		return err
	}
	if hidden > 0 {
		cmd.PrintErrf("The secret values of %s are hidden. --%s prints them.\n", countObjects(hidden), showSecretsFlag)
	}
	if undecoded > 0 {
		return fmt.Errorf("%d of %d objects could not be decoded; `spannerstore ls` lists them all", undecoded, printed+undecoded)
	}
	if printed == 0 {
		cmd.PrintErrln("There are no objects under " + printable(start))
	}
	return nil
}
