package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

type format string

const (
	formatText format = "text"
	formatJSON format = "json"
	formatYAML format = "yaml"
	formatRaw  format = "raw"
)

// output is a command's -o flag.
type output struct {
	format  format
	choices []string
	// printed counts the reports so far.
	printed int
}

// addOutput gives cmd an -o flag that takes JSON and the given formats, of which the first is the default.
func addOutput(cmd *cobra.Command, formats ...format) *output {
	o := &output{format: formats[0]}
	for _, choice := range append(formats, formatJSON) {
		o.choices = append(o.choices, string(choice))
	}
	cmd.Flags().VarP(o, "output", "o", "one of "+strings.Join(o.choices, ", "))
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(o.choices, cobra.ShellCompDirectiveNoFileComp)))
	return o
}

func (o *output) String() string { return string(o.format) }
func (o *output) Type() string   { return "format" }

func (o *output) Set(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(o.choices, text) {
		return fmt.Errorf("choose one of %s", strings.Join(o.choices, ", "))
	}
	o.format = format(text)
	return nil
}

// report is a result that marshals as JSON, and reads as text.
type report interface{ text() string }

// print writes r as text, or as JSON on one line, so that long output can be read as it comes.
func (o *output) print(cmd *cobra.Command, r report) error {
	o.printed++
	if o.format != formatJSON {
		_, err := io.WriteString(cmd.OutOrStdout(), stored.Escaped(r.text()))
		return err
	}
	line, err := stored.MarshalJSON(r)
	if err != nil {
		return err
	}
	_, err = cmd.OutOrStdout().Write(append(line, '\n'))
	return err
}

// microseconds is all of a commit's time, so that --at with it includes the commit.
const microseconds = "2006-01-02T15:04:05.000000Z07:00"

// etcdRevisions is above any revision that etcd has counted to by itself.
const etcdRevisions = 1e15

// moment is a revision with its time. The revision is a string in JSON, whose
// readers often round numbers above 2^53.
type moment struct {
	Revision revision.Revision `json:"revision,string"`
	Time     time.Time         `json:"time,omitzero"`
}

func momentOf(rev revision.Revision) moment {
	// One of etcd's own revisions is no time.
	if rev < etcdRevisions {
		return moment{Revision: rev}
	}
	return moment{Revision: rev, Time: rev.Timestamp().Time()}
}

func (m moment) String() string {
	if m.Revision == 0 {
		return "none"
	}
	return fmt.Sprintf("%d (%s)", m.Revision, m.Time.Format(time.RFC3339))
}

// seconds returns a revision's time, for a message.
func seconds(rev revision.Revision) string { return rev.Timestamp().Time().Format(time.RFC3339) }

// columns aligns lines whose cells are separated by tabs.
func columns(lines ...string) string {
	var aligned strings.Builder
	writer := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, line := range lines {
		fmt.Fprintln(writer, line)
	}
	_ = writer.Flush() // A strings.Builder never fails.
	return aligned.String()
}

func byteSize(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
