package test

import (
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/tuning"
)

// TestScenarios runs the scripts that testdata/scenarios/README.md describes.
func TestScenarios(t *testing.T) {
	testkit.QuietLogs(t)
	paths, err := filepath.Glob("../testdata/scenarios/*.txt")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".txt"), func(t *testing.T) {
			script, err := os.ReadFile(path)
			require.NoError(t, err)
			testkit.InVirtualTime(t, func(t *testing.T) { runScenario(t, path, string(script)) })
		})
	}
}

// scenario is the state of a script, by the names that it gave.
type scenario struct {
	*simulated
	servers  map[string]simulatedServer
	watches  map[string]*scenarioWatch
	marks    map[string]revision.Revision
	token    string
	parallel sync.WaitGroup
}

var scenarioCommands = map[string]func(*scenario, *line){
	"spanner": (*scenario).createSpanner, "start": (*scenario).startServer, "faults": (*scenario).setFaults, "count": (*scenario).count,
	"put": (*scenario).put, "delete": (*scenario).delete, "list": (*scenario).list, "mark": (*scenario).mark, "edit": (*scenario).edit,
	"watch": (*scenario).watch, "events": (*scenario).events, "silent": (*scenario).silent, "gone": (*scenario).gone,
	"exact-lists": (*scenario).exactLists, "compact": (*scenario).compact,

	"stop":             func(s *scenario, l *line) { s.server(l).backend.Close() },
	"freeze":           func(s *scenario, l *line) { s.server(l).client.Freeze(l.duration()) },
	"freeze-at-write":  func(s *scenario, l *line) { s.server(l).client.FreezeAtNextWrite(l.duration()) },
	"freeze-at-commit": func(s *scenario, l *line) { s.server(l).client.FreezeAtNextCommit(l.duration()) },
	"split":            func(s *scenario, l *line) { s.spanner.Split(l.number()) },
	"merge":            func(s *scenario, l *line) { s.spanner.Merge(l.number()) },
	"stall":            func(s *scenario, l *line) { s.spanner.Stall(l.number(), l.duration()) },
	"sleep":            func(_ *scenario, l *line) { time.Sleep(l.duration()) },
	"wait":             func(s *scenario, _ *line) { s.parallel.Wait() },
}

func runScenario(t *testing.T, path, script string) {
	s := &scenario{
		simulated: &simulated{t: t}, servers: map[string]simulatedServer{},
		watches: map[string]*scenarioWatch{}, marks: map[string]revision.Revision{},
	}
	var current int
	defer func() {
		if t.Failed() {
			t.Logf("at %s:%d", path, current+1)
		}
	}()
	var text string
	for current, text = range strings.Split(script, "\n") {
		text, _, _ = strings.Cut(text, "#")
		text, parallel := strings.CutSuffix(strings.TrimSpace(text), "&")
		if text == "" {
			continue
		}
		l := &line{t: t, words: strings.Fields(text), FlagSet: flag.NewFlagSet("", flag.ContinueOnError)}
		command := scenarioCommands[l.word()]
		require.NotNil(t, command, "unknown command")
		run := func() {
			command(s, l)
			assert.Empty(t, l.words, "words left over")
		}
		if parallel {
			s.parallel.Go(run)
		} else {
			run()
		}
		if t.Failed() {
			return
		}
	}
}

// line is the words of a command that are still to be read.
type line struct {
	t     *testing.T
	words []string
	*flag.FlagSet
}

func (l *line) word() string {
	require.NotEmpty(l.t, l.words, "a word is missing")
	word := l.words[0]
	l.words = l.words[1:]
	return word
}

func (l *line) number() int {
	number, err := strconv.Atoi(l.word())
	require.NoError(l.t, err)
	return number
}

func (l *line) duration() time.Duration {
	duration, err := time.ParseDuration(l.word())
	require.NoError(l.t, err)
	return duration
}

// flags reads those that have been defined.
func (l *line) flags() {
	require.NoError(l.t, l.Parse(l.words))
	l.words = l.Args()
}

func (l *line) rest() []string {
	rest := append([]string{}, l.words...)
	l.words = nil
	return rest
}

func (s *scenario) server(l *line) simulatedServer {
	name := l.word()
	require.Contains(s.t, s.servers, name)
	return s.servers[name]
}

// revision reads a mark, such as floor or floor-1.
func (s *scenario) revision(text string) revision.Revision {
	name, offset := text, 0
	if sign := strings.IndexAny(text, "+-"); sign >= 0 {
		var err error
		offset, err = strconv.Atoi(text[sign:])
		require.NoError(s.t, err)
		name = text[:sign]
	}
	require.Contains(s.t, s.marks, name)
	return s.marks[name] + revision.Revision(offset)
}

func (s *scenario) createSpanner(l *line) {
	config := fakespanner.Config{Seed: 1, ReadLatency: 2 * time.Millisecond, CommitLatency: 12 * time.Millisecond, StreamDelay: 30 * time.Millisecond}
	l.IntVar(&config.Partitions, "partitions", 1, "")
	l.DurationVar(&config.Tick, "tick", 0, "")
	l.DurationVar(&config.Retention, "retention", time.Hour, "")
	l.DurationVar(&config.ClockOffset, "clock", 0, "")
	l.flags()
	s.simulated = newSimulated(s.t, config)
}

func (s *scenario) startServer(l *line) {
	var config spannerstore.Config
	name, direct := l.word(), l.Bool("direct", false, "")
	l.DurationVar(&config.CompactionInterval, "compaction", 0, "")
	l.flags()
	s.directReadDelay = testkit.Forever
	if *direct {
		s.directReadDelay = 0
	}
	s.servers[name] = s.start(config, tuning.Tuning{})
}

func (s *scenario) setFaults(l *line) {
	var faults fakespanner.Faults
	for name, chance := range map[string]*float64{
		"abort": &faults.Abort, "lose-reply": &faults.LoseReply, "lose-request": &faults.LoseRequest, "fail-read": &faults.FailRead,
		"cut-stream": &faults.CutStream, "omit-children": &faults.OmitChildren, "drop-record": &faults.DropRecord,
	} {
		l.Float64Var(chance, name, 0, "")
	}
	l.flags()
	s.spanner.SetFaults(faults)
}

// count shows that a script met the hazard that it is about.
func (s *scenario) count(l *line) {
	// A counter may move just after the event that the script has seen.
	synctest.Wait()
	stats, own := s.spanner.Stats(), s.metrics()
	counts := map[string]int{
		"ties": stats.Ties, "aborts": stats.Aborts, "spanning-commits": stats.SpanningCommits, "readers": stats.MostReaders,
		"omitted-children": stats.OmittedChildren, "omitted-old-values": stats.OmittedOldValues,
		"repairs": testkit.Counted(s.t, own.Repairs), "external-writes": testkit.Counted(s.t, own.ExternalWrites), "expired": testkit.Counted(s.t, own.Expired),
	}
	name, relation, want := l.word(), l.word(), l.number()
	require.Contains(s.t, counts, name)
	outcomes := map[string]bool{"=": counts[name] == want, ">": counts[name] > want, "<": counts[name] < want}
	require.True(s.t, outcomes[relation], "%s is %d", name, counts[name])
}
