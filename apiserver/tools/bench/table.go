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
	repeatedPatch        = figure{label: "One object patched again and again, p50 ms", decimals: 1}
	alternatingPatch     = figure{label: "The same, through each apiserver in turn, p50 ms", decimals: 1}
	idleGet              = figure{label: "A get, while another resource is written, p50 ms", decimals: 1}
	idleListOnSame       = figure{label: "Consistent list of an idle resource, writing apiserver, p50 ms", decimals: 1}
	idleListOnOther      = figure{label: "Consistent list of an idle resource, other apiserver, p50 ms", decimals: 1}
	residentAfterWrites  = figure{label: "Resident MiB after 20,000 creates"}
	heapAfterWrites      = figure{label: "Live heap MiB after 20,000 creates"}
	residentAfterRestart = figure{label: "Resident MiB after a restart with 20,000 objects"}
	timeToReady          = figure{label: "Seconds to ready with 20,000 objects", decimals: 1}
	callsWhileIdle       = figure{label: "RPCs/s of an idle apiserver, following the stream", decimals: 1}

	residentWithTenants     = figure{label: "Endpoint's resident MiB on the fake, 1,000 tenants with 60 idle watches on one connection each"}
	residentWithConnections = figure{label: "Endpoint's resident MiB on the fake, 200 tenants with 60 idle watches on 60 connections each"}
	callsWithOneTenant      = figure{label: "Endpoint's RPCs/s on the fake, with 1 idle tenant", decimals: 1}
	callsWithManyTenants    = figure{label: "Endpoint's RPCs/s on the fake, with 1,000 idle tenants", decimals: 1}

	clusterOnOne  = newClusterFigures("1 apiserver")
	clusterOnBoth = newClusterFigures("2 apiservers")

	rolloutsOnOne   = newRolloutFigures("1 apiserver")
	rolloutsOnThree = newRolloutFigures("3 apiservers")

	startOnConfigMaps = newStartFigures("ConfigMaps, the fake")
	startOnSecrets    = newStartFigures("encrypted Secrets, the fake")
	startOnCustom     = newStartFigures("custom resources, the fake")
	startOnEmulator   = newStartFigures("ConfigMaps, the emulator")
	exportRate        = figure{label: "Export on the fake, objects/s", moreIsBetter: true}
	exportCPU         = figure{label: "Export on the fake, CPU s of the command", decimals: 1}
	exportStoreCPU    = figure{label: "Export on the fake, CPU s of the fake", decimals: 1}

	figures = slices.Concat([]*figure{
		&manyOnOne, &manyOnBoth, &loneClient, &eventOnSame, &eventOnOther, &repeatedPatch, &alternatingPatch, &idleGet, &idleListOnSame, &idleListOnOther,
		&residentAfterWrites, &heapAfterWrites, &residentAfterRestart, &timeToReady, &callsWhileIdle,
		&residentWithTenants, &residentWithConnections, &callsWithOneTenant, &callsWithManyTenants,
		&exportRate, &exportCPU, &exportStoreCPU,
	}, rolloutsOnOne.all(), rolloutsOnThree.all(), clusterOnOne.all(), clusterOnBoth.all(), startOnConfigMaps.all(), startOnSecrets.all(), startOnCustom.all(), startOnEmulator.all())
)

// samples are what one round of a case measured on one backend.
type samples map[*figure]float64

func (s samples) String() string {
	var text strings.Builder
	for _, f := range figures {
		if value, measured := s[f]; measured {
			fmt.Fprintf(&text, "    %s: %.*f\n", f.label, f.decimals, value)
		}
	}
	return text.String()
}

// results have each round's sample, by figure and backend.
type results map[*figure]map[string][]float64

func (r results) add(backend string, measured samples) {
	for f, value := range measured {
		if r[f] == nil {
			r[f] = map[string][]float64{}
		}
		r[f][backend] = append(r[f][backend], value)
	}
}

func (r results) print(out io.Writer, s settings) error {
	if len(r) == 0 {
		return nil
	}
	fmt.Fprintf(out, "\nMedians of %d rounds on %d cores, with the range of the ratios. Spanner is %s, unless the case is on the fake.\n\n",
		s.rounds, runtime.NumCPU(), cmp.Or(s.instance, "the emulator, which keeps nothing on disk"))
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, b := range s.backends {
		fmt.Fprint(table, "\t", b.name)
	}
	peers := []string{etcdName}
	if slices.ContainsFunc(s.backends, func(b backend) bool { return b.name == floorName }) {
		peers = append(peers, floorName)
	}
	for _, peer := range peers {
		fmt.Fprintf(table, "\tspanner × %s\tendpoint × %s", peer, peer)
	}
	fmt.Fprintln(table)
	for _, f := range figures {
		rounds := r[f]
		if rounds == nil {
			continue
		}
		cells := []string{f.label}
		for _, b := range s.backends {
			cells = append(cells, formatMedian(rounds[b.name], f.decimals))
		}
		for _, peer := range peers {
			cells = append(cells, formatRatios(rounds[spannerName], rounds[peer]), formatRatios(rounds[endpointName], rounds[peer]))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func formatMedian(values []float64, decimals int) string {
	if len(values) == 0 {
		return "-"
	}
	return strconv.FormatFloat(median(values), 'f', decimals, 64)
}

// formatRatios compares each round with the peer's of the same round.
func formatRatios(own, peer []float64) string {
	var ratios []float64
	for round := range min(len(own), len(peer)) {
		ratios = append(ratios, own[round]/peer[round])
	}
	if len(ratios) == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f (%.2f to %.2f)", median(ratios), slices.Min(ratios), slices.Max(ratios))
}

func percentile(values []float64, p int) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)-1)*p/100]
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
