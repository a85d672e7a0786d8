package main

import (
	"cmp"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// figure is one row of the table.
type figure struct {
	label    string
	decimals int
}

var (
	manyOnOne            = figure{"Creates/s, 64 clients on one apiserver", 0}
	manyOnBoth           = figure{"Creates/s, 64 clients over both", 0}
	loneClient           = figure{"Creates/s, 1 client", 0}
	eventOnSame          = figure{"Write sent to event seen, same apiserver, p50 ms", 1}
	eventOnOther         = figure{"Write sent to event seen, other apiserver, p50 ms", 1}
	idleListOnSame       = figure{"Consistent list of an idle resource, writing apiserver, p50 ms", 1}
	idleListOnOther      = figure{"Consistent list of an idle resource, other apiserver, p50 ms", 1}
	residentAfterWrites  = figure{"Resident MiB after 20,000 creates", 0}
	heapAfterWrites      = figure{"Live heap MiB after 20,000 creates", 0}
	residentAfterRestart = figure{"Resident MiB after a restart with 20,000 objects", 0}
	timeToReady          = figure{"Seconds to ready with 20,000 objects", 1}
	callsWhileIdle       = figure{"RPCs/s of an idle apiserver, following the stream", 1}

	residentWithTenants     = figure{"Endpoint's resident MiB, 200 tenants with 60 idle watches on one connection each", 0}
	residentWithConnections = figure{"Endpoint's resident MiB, 200 tenants with 60 idle watches on 60 connections each", 0}
	callsWithOneTenant      = figure{"Endpoint's RPCs/s with 1 idle tenant", 1}
	callsWithManyTenants    = figure{"Endpoint's RPCs/s with 200 idle tenants", 1}

	figures = []*figure{
		&manyOnOne, &manyOnBoth, &loneClient, &eventOnSame, &eventOnOther, &idleListOnSame, &idleListOnOther,
		&residentAfterWrites, &heapAfterWrites, &residentAfterRestart, &timeToReady, &callsWhileIdle,
		&residentWithTenants, &residentWithConnections, &callsWithOneTenant, &callsWithManyTenants,
	}
)

// samples are what one case measured on one backend.
type samples map[*figure][]float64

func (s samples) add(f *figure, value float64) { s[f] = append(s[f], value) }

// String shows every sample, and so the spread that a median hides.
func (s samples) String() string {
	var text strings.Builder
	for _, f := range figures {
		if values := s[f]; values != nil {
			fmt.Fprintf(&text, "    %s: %.*f\n", f.label, f.decimals, values)
		}
	}
	return text.String()
}

// results are the medians, by figure and backend.
type results map[*figure]map[string]float64

func (r results) add(backend string, measured samples) {
	for f, values := range measured {
		if r[f] == nil {
			r[f] = map[string]float64{}
		}
		r[f][backend] = median(values)
	}
}

func (r results) print(out io.Writer, s settings) error {
	fmt.Fprintf(out, "\nMedians of %d rounds on %d cores. Spanner is %s.\n\n",
		s.rounds, runtime.NumCPU(), cmp.Or(s.instance, "the emulator, which keeps nothing on disk"))
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tSpanner\tendpoint\tetcd\tkine\t× etcd\t× kine\tendpoint × etcd\tendpoint × kine")
	for _, f := range figures {
		medians := r[f]
		if medians == nil {
			continue
		}
		cells := []string{f.label}
		for _, b := range backends {
			cells = append(cells, formatCell(medians[b.name], f.decimals))
		}
		for _, own := range []string{spannerName, endpointName} {
			for _, peer := range []string{etcdName, kineName} {
				var ratio float64
				if medians[peer] != 0 {
					ratio = medians[own] / medians[peer]
				}
				cells = append(cells, formatCell(ratio, 2))
			}
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// formatCell takes zero for a figure that was not measured.
func formatCell(value float64, decimals int) string {
	if value == 0 {
		return "-"
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
