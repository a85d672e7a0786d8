package main

import (
	"context"
	"slices"
)

const (
	loneDeployments = 25
	loneReplicas    = 3
	loneNodes       = 10
)

// rolloutFigures are those of one arrangement of apiservers.
type rolloutFigures struct{ time, conflicts figure }

func newRolloutFigures(apiservers string) rolloutFigures {
	return rolloutFigures{
		time:      figure{label: "A Deployment created and rolled, " + apiservers + ", p50 ms"},
		conflicts: figure{label: "Conflicts on 25 Deployments and their ReplicaSets, " + apiservers},
	}
}

// loneRollouts runs one small Deployment at a time, so that latency and not CPU sets the pace.
func loneRollouts(figures *rolloutFigures) round {
	return func(ctx context.Context, servers controlPlane, measured samples) error {
		c, err := startCluster(ctx, servers)
		if err != nil {
			return err
		}
		defer c.stop()
		c.replicas = loneReplicas
		if err := c.AddNodes(&servers[0].config, loneNodes); err != nil {
			return err
		}
		took, err := c.run(c.Lost, loneDeployments, 1)
		if err != nil {
			return err
		}
		measured[&figures.time] = median(took.rollouts)
		measured[&figures.conflicts], err = servers[0].conflictsOn(ctx, "deployments", "replicasets")
		return err
	}
}

func (s *server) conflictsOn(ctx context.Context, resources ...string) (conflicts float64, err error) {
	calls, err := s.metrics(ctx, "apiserver_request_total")
	for _, metric := range calls {
		if labels := labelsOf(metric); labels["code"] == "409" && slices.Contains(resources, labels["resource"]) {
			conflicts += metric.GetCounter().GetValue()
		}
	}
	return conflicts, err
}
