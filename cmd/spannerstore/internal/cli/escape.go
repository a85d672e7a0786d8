package cli

import (
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// printable is how a message shows a key, or any other name that was stored.
func printable(name string) string { return stored.Printable(name) }

// escapeMessages escapes every command's errors, warnings and questions, and the
// completions that a shell shows. Results are escaped by output.print.
func escapeMessages(cmd *cobra.Command, _ []string) {
	root := cmd.Root()
	root.SetErr(escapingWriter{root.ErrOrStderr()})
	if cmd.Name() == cobra.ShellCompRequestCmd {
		root.SetOut(escapingWriter{root.OutOrStdout()})
	}
}

// escapingWriter escapes control characters, which any client can store in a key or a value. Each write is one message.
type escapingWriter struct{ to io.Writer }

func (w escapingWriter) Write(message []byte) (int, error) {
	text := stored.Escaped(string(message))
	// An error can have several lines. Indented, none of them passes for another message.
	if strings.HasPrefix(text, "Error:") || strings.HasPrefix(text, "Warning:") {
		text = strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", "\n  ") + "\n"
	}
	if _, err := w.to.Write([]byte(text)); err != nil {
		return 0, err
	}
	return len(message), nil
}
