package cli

import (
	"bufio"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/internal/engine"
)

// session is one run of a command on its database.
type session struct {
	*cobra.Command
	database *engine.Engine
	progress progressDisplay
	out      *output
}

// runs gives cmd an -o flag, and makes it open the database, call do, and print the report unless that is nil.
func (g *globals) runs(cmd *cobra.Command, do func(s session, args []string) (report, error)) *cobra.Command {
	out := addOutput(cmd, formatText)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return g.withEngine(cmd.Context(), func(database *engine.Engine) error {
			s := session{cmd, database, newProgress(cmd.ErrOrStderr()), out}
			result, err := do(s, args)
			s.progress.End()
			if err != nil || result == nil {
				return err
			}
			return s.print(result)
		})
	}
	return cmd
}

func (s session) print(r report) error { return s.out.print(s.Command, r) }

// tell writes a line to standard error.
func (s session) tell(format string, args ...any) {
	s.progress.End()
	s.PrintErrf(format+"\n", args...)
}

func addYes(cmd *cobra.Command) { cmd.Flags().BoolP("yes", "y", false, "do not ask first") }

// confirm asks, unless --yes was given. After a no, its error says that nothing was done, such as "deleted".
func (s session) confirm(question, done string) error {
	if yes, _ := s.Flags().GetBool("yes"); yes {
		return nil
	}
	s.progress.End()
	// No context ends a read of the terminal, so Ctrl-C has to end the process.
	signal.Reset(os.Interrupt, syscall.SIGTERM)
	s.PrintErr(question, " [y/N] ")
	answer, err := bufio.NewReader(s.InOrStdin()).ReadString('\n')
	if err != nil {
		// The input has ended without a newline, so the question's line is still open.
		s.PrintErrln()
	}
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
		return nil
	}
	return fmt.Errorf("nothing was %s; answer y, or pass --yes", done)
}
