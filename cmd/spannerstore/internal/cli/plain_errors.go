package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"
)

// warningLog is a klog.LogSink for a terminal. It prints the library's errors as
// sentences, and drops its other lines, which matter only in a server's log.
type warningLog struct {
	to io.Writer
	// silenced is closed by Ctrl-C, which fails every call in flight.
	silenced <-chan struct{}
}

func (l warningLog) Error(err error, message string, _ ...any) {
	// Upstream logs this at every attempt, and the commands name each such value themselves.
	if message == "failed to decrypt data" {
		return
	}
	select {
	case <-l.silenced:
	default:
		if err != nil {
			message += ": " + err.Error()
		}
		fmt.Fprintln(l.to, "Warning:", strings.TrimSpace(message))
	}
}

func (warningLog) Init(klog.RuntimeInfo)            {}
func (warningLog) Enabled(int) bool                 { return false }
func (warningLog) Info(int, string, ...any)         {}
func (l warningLog) WithValues(...any) klog.LogSink { return l }
func (l warningLog) WithName(string) klog.LogSink   { return l }

// failedCall is an error from Spanner or etcd.
type failedCall interface {
	error
	GRPCStatus() *status.Status
}

// nameInterruption makes cmd say "interrupted" in place of the call that Ctrl-C happened to end.
func nameInterruption(cmd *cobra.Command) {
	run := cmd.RunE
	if run == nil {
		return
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		err := run(cmd, args)
		if err == nil || cmd.Context().Err() == nil {
			return err
		}
		ended := context.Cause(cmd.Context())
		if call, ok := errors.AsType[failedCall](err); ok {
			ended = call
		} else if !strings.Contains(err.Error(), ended.Error()) {
			ended = context.Canceled
		}
		// The text around it may say how to go on.
		return errors.New(strings.Replace(err.Error(), ended.Error(), "interrupted", 1))
	}
}
