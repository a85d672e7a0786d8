//go:build kubernetes1.38

package apiserver

import (
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	featuremetrics "k8s.io/component-base/metrics/prometheus/feature"
)

func addFeatureMetrics() {
	utilfeature.DefaultMutableFeatureGate.AddMetrics(featuremetrics.RecordFeatureInfo)
}
