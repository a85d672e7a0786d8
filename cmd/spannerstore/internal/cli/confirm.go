package cli

import (
	"bufio"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

func addYes(cmd *cobra.Command) *bool {
	return cmd.Flags().BoolP("yes", "y", false, "do not ask first")
}

func confirm(cmd *cobra.Command, question string) bool {
	// No context ends a read of the terminal, so Ctrl-C has to end the process.
	signal.Reset(os.Interrupt, syscall.SIGTERM)
	cmd.PrintErr(question, " [y/N] ")
	answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // Input may end without a newline.
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}
