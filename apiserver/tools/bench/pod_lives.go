package main

import (
	"cmp"
	"context"
	"os"
	"slices"
	"time"

	"github.com/prometheus/procfs"
)

// processes are those whose CPU is shown, by the first 15 bytes of their names.
var processes = []string{"kube-apiserver", "spannerstore", "bare-store", "emulator_main", "etcd", "kine", "kube-controller", "kube-scheduler", "kwok"}

// callKinds are the tags of reads, and the methods of other calls.
var callKinds = []string{"write", "Commit", "Rollback", "get", "heads", "direct", "list", "count", "expiry", "changes"}

// clusterFigures are those of one arrangement of apiservers.
type clusterFigures struct {
	pods, calls, startup, leasePause figure
	// cpu has one for each of processes.
	cpu []*figure
	// spannerCalls has one for each of callKinds.
	spannerCalls []*figure
}

func newClusterFigures(apiservers string) clusterFigures {
	f := clusterFigures{
		pods:       figure{label: "Pods/s, " + apiservers, decimals: 1, moreIsBetter: true},
		calls:      figure{label: "Slowest kind of API call, " + apiservers + ", p99 ms"},
		startup:    figure{label: "Pod created to Running, " + apiservers + ", p99 ms"},
		leasePause: figure{label: "Longest pause between a leader's renewals, " + apiservers + ", s", decimals: 1},
	}
	for _, name := range processes {
		f.cpu = append(f.cpu, &figure{label: "CPU ms a pod, " + apiservers + ", " + name, decimals: 1})
	}
	for _, kind := range callKinds {
		f.spannerCalls = append(f.spannerCalls, &figure{label: "Calls to Spanner a pod, " + apiservers + ", " + kind, decimals: 1})
	}
	return f
}

func (f *clusterFigures) all() []*figure {
	return slices.Concat([]*figure{&f.pods, &f.calls, &f.startup, &f.leasePause}, f.cpu, f.spannerCalls)
}

// podLives keeps the processors busy.
func podLives(figures *clusterFigures) round {
	const pods = deploymentsInRound * podsOfDeployment
	return func(ctx context.Context, servers controlPlane, measured samples) error {
		c, err := startCluster(ctx, servers)
		if err != nil {
			return err
		}
		defer c.stop()
		if err := c.AddNodes(&servers[0].config, clusterNodes); err != nil {
			return err
		}
		if _, err := c.run(c.Lost, deploymentsAtOnce/2, deploymentsAtOnce); err != nil {
			return err
		}
		before, err := callDurations(ctx, servers)
		if err != nil {
			return err
		}
		started, cpuBefore := time.Now(), cpuOfChildren()
		var took times
		work := func() { took, err = c.run(c.Lost, deploymentsInRound, deploymentsAtOnce) }
		if proxy := servers[0].store.proxy; proxy == nil {
			work()
		} else {
			for _, call := range proxy.Record(work) {
				if kind := slices.Index(callKinds, cmp.Or(call.Tag, call.Method)); kind >= 0 {
					measured[figures.spannerCalls[kind]] += 1.0 / pods
				}
			}
		}
		if err != nil {
			return err
		}
		measured[&figures.pods], measured[&figures.startup] = pods/time.Since(started).Seconds(), percentile(took.startups, 99)
		cpuAfter := cpuOfChildren()
		for i, name := range processes {
			if seconds, runs := cpuAfter[name]; runs {
				measured[figures.cpu[i]] = 1000 * (seconds - cpuBefore[name]) / pods
			}
		}
		after, err := callDurations(ctx, servers)
		if err != nil {
			return err
		}
		measured[&figures.calls] = 1000 * after.slowestP99Since(before)
		c.pauseMu.Lock()
		defer c.pauseMu.Unlock()
		measured[&figures.leasePause] = c.longestPause.Seconds()
		return nil
	}
}

// thisProcess is the name under which cpuOfChildren gives the benchmark's own time. The fake Spanner runs in it.
const thisProcess = "bench"

// cpuOfChildren returns the seconds so far, by name. It is empty on a system without /proc.
func cpuOfChildren() map[string]float64 {
	seconds := map[string]float64{}
	all, _ := procfs.AllProcs()
	for _, process := range all {
		stat, err := process.Stat()
		switch {
		case err != nil:
		case stat.PID == os.Getpid():
			seconds[thisProcess] = stat.CPUTime()
		case stat.PPID == os.Getpid():
			seconds[stat.Comm] += stat.CPUTime()
		}
	}
	return seconds
}
