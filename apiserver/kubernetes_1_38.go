//go:build kubernetes1.38

package apiserver

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuremetrics "k8s.io/component-base/metrics/prometheus/feature"
)

// untilSignal is not upstream's, which has moved to a package that 1.37 lacks.
func untilSignal() context.Context {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	return ctx
}

func addFeatureMetrics() {
	utilfeature.DefaultMutableFeatureGate.AddMetrics(featuremetrics.RecordFeatureInfo)
}
