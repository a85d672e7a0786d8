package main

import (
	"context"
	"slices"

	dto "github.com/prometheus/client_model/go"
	"google.golang.org/protobuf/proto"
	"k8s.io/component-base/metrics/testutil"
)

// fewestCalls is how many a kind needs for its 99th percentile to be more than its slowest.
const fewestCalls = 100

// callKind is what upstream's objective applies to, one by one: each verb of each resource.
type callKind struct {
	server                             *server
	verb, group, resource, subresource string
}

// durations are the apiservers' own histograms of their calls, from which that objective is defined.
type durations map[callKind]*dto.Histogram

func callDurations(ctx context.Context, servers []*server) (durations, error) {
	all := durations{}
	for _, s := range servers {
		histograms, err := s.metrics(ctx, "apiserver_request_sli_duration_seconds")
		if err != nil {
			return nil, err
		}
		for _, metric := range histograms {
			labels := labelsOf(metric)
			if slices.Contains([]string{"GET", "POST", "PUT", "PATCH", "DELETE"}, labels["verb"]) {
				all[callKind{s, labels["verb"], labels["group"], labels["resource"], labels["subresource"]}] = metric.GetHistogram()
			}
		}
	}
	return all, nil
}

// slowestP99Since returns seconds.
func (d durations) slowestP99Since(before durations) (slowest float64) {
	for kind, total := range d {
		since := proto.CloneOf(total)
		since.SampleCount = new(total.GetSampleCount() - before[kind].GetSampleCount())
		for i, bucket := range before[kind].GetBucket() {
			*since.Bucket[i].CumulativeCount -= bucket.GetCumulativeCount()
		}
		if since.GetSampleCount() >= fewestCalls {
			slowest = max(slowest, (&testutil.Histogram{Histogram: since}).Quantile(0.99))
		}
	}
	return slowest
}
