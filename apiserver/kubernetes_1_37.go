//go:build !kubernetes1.38

package apiserver

import utilfeature "k8s.io/apiserver/pkg/util/feature"

func addFeatureMetrics() { utilfeature.DefaultMutableFeatureGate.AddMetrics() }
