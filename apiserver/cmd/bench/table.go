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
	label        string
	decimals     int
	moreIsBetter bool
}

var (
	manyOnOne            = figure{label: "Creates/s, 64 clients on one apiserver", moreIsBetter: true}
	manyOnBoth           = figure{label: "Creates/s, 64 clients over both", moreIsBetter: true}
	loneClient           = figure{label: "Creates/s, 1 client", moreIsBetter: true}
	eventOnSame          = figure{label: "Write sent to event seen, same apiserver, p50 ms", decimals: 1}
	eventOnOther         = figure{label: "Write sent to event seen, other apiserver, p50 ms", decimals: 1}
	idleListOnSame       = figure{label: "Consistent list of an idle resource, writing apiserver, p50 ms", decimals: 1}
	idleListOnOther      = figure{label: "Consistent list of an idle resource, other apiserver, p50 ms", decimals: 1}
	residentAfterWrites  = figure{label: "Resident MiB after 20,000 creates"}
	heapAfterWrites      = figure{label: "Live heap MiB after 20,000 creates"}
	residentAfterRestart = figure{label: "Resident MiB after a restart with 20,000 objects"}
	timeToReady          = figure{label: "Seconds to ready with 20,000 objects", decimals: 1}
	callsWhileIdle       = figure{label: "RPCs/s of an idle apiserver, following the stream", decimals: 1}

	residentWithTenants     = figure{label: "Endpoint's resident MiB, 200 tenants with 60 idle watches on one connection each"}
	residentWithConnections = figure{label: "Endpoint's resident MiB, 200 tenants with 60 idle watches on 60 connections each"}
	callsWithOneTenant      = figure{label: "Endpoint's RPCs/s with 1 idle tenant", decimals: 1}
	callsWithManyTenants    = figure{label: "Endpoint's RPCs/s with 200 idle tenants", decimals: 1}

	clusterOnOne  = newClusterFigures("1 apiserver")
	clusterOnBoth = newClusterFigures("2 apiservers")

	figures = []*figure{
		&manyOnOne, &manyOnBoth, &loneClient, &eventOnSame, &eventOnOther, &idleListOnSame, &idleListOnOther,
		&residentAfterWrites, &heapAfterWrites, &residentAfterRestart, &timeToReady, &callsWhileIdle,
		&residentWithTenants, &residentWithConnections, &callsWithOneTenant, &callsWithManyTenants,
		&clusterOnOne.pods, &clusterOnOne.calls, &clusterOnOne.startup, &clusterOnOne.leasePause,
		&clusterOnBoth.pods, &clusterOnBoth.calls, &clusterOnBoth.startup, &clusterOnBoth.leasePause,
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
	if len(r) == 0 {
		return nil
	}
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

func percentile(values []float64, p int) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)-1)*p/100]
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
