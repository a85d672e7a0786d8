// Command bench is `make bench`: it runs the same kube-apiserver on Spanner, through the
// library and through the etcd endpoint, and on etcd and kine, and prints one table of medians and ratios.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
)

type settings struct {
	binaries string
	instance string
	rounds   int
	// objects is the size of a large cluster.
	objects int
	// fake, unless it is nil, is the Spanner to use in place of the emulator.
	fake        *fakespanner.Config
	readLatency time.Duration
	// replicas is how many the endpoint has. Each apiserver uses one, or with listReplicas all of them.
	replicas     int
	listReplicas bool
	// countCalls puts a proxy in front of the emulator.
	countCalls         bool
	cases              *regexp.Regexp
	backends           []backend
	chartPath, mixPath string
}

func main() {
	s := settings{backends: usualBackends}
	flag.StringVar(&s.binaries, "bin", "bin", "the `directory` with kube-apiserver, spannerstore, etcd and kine")
	flag.StringVar(&s.instance, "instance", "", "use a real `instance`, projects/P/instances/I, in place of the emulator; "+
		"each case creates and drops a database named bench-*")
	flag.IntVar(&s.rounds, "rounds", 5, "how many times to measure each case")
	flag.IntVar(&s.objects, "objects", 200_000, "how many objects the start-* cases store")
	flag.DurationVar(&s.readLatency, "read-latency", fakespanner.Production.ReadLatency, "the time of a read in the cases on the fake")
	flag.BoolVar(&s.listReplicas, "list-replicas", false, "give each apiserver every replica of the endpoint, and not one of its own")
	flag.BoolVar(&s.countCalls, "count-calls", false, "count the calls to the emulator for each pod of the cluster-* cases, at a proxy that slows them")
	flag.Func("cases", "run only the cases that match a `regexp`, of "+strings.Join(caseNames(), ", "), func(text string) (err error) {
		s.cases, err = regexp.Compile(text)
		return err
	})
	flag.Func("backends", "run only a comma-separated `list` of spanner, endpoint, etcd, kine, etcd-3 and floor", func(text string) (err error) {
		s.backends, err = backendsNamed(strings.Split(text, ","))
		return err
	})
	flag.StringVar(&s.chartPath, "chart", "", "also draw the results into an SVG `file`")
	flag.StringVar(&s.mixPath, "mix", "", "save the writes that the case sizing counts to a JSON `file`")
	flag.Parse()
	if err := run(s); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(s settings) error {
	switch {
	case s.rounds < 1 || s.objects < 1:
		return errors.New("-rounds and -objects must be at least 1")
	case !slices.ContainsFunc(cases, s.wants):
		return fmt.Errorf("-cases matches none of %s", strings.Join(caseNames(), ", "))
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()

	results := results{}
	for _, c := range cases {
		if !s.wants(c) {
			continue
		}
		if err := runCase(ctx, s.forCase(c), c, results); err != nil {
			return errors.Join(err, context.Cause(ctx))
		}
	}
	if err := results.print(os.Stdout, s); err != nil || s.chartPath == "" {
		return err
	}
	return results.writeChart(s.chartPath)
}

func (s settings) wants(c benchCase) bool {
	if s.cases == nil {
		return !c.onRequest
	}
	return s.cases.MatchString(c.name)
}

func (s settings) forCase(c benchCase) settings {
	s.replicas = 1
	if c.replicaEach {
		s.replicas = c.apiservers
	}
	if c.spanner == timedFake {
		s.fake = new(fakespanner.Production)
		s.fake.ReadLatency, s.fake.Partitions = s.readLatency, 4
	}
	return s
}
