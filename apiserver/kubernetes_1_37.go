//go:build !kubernetes1.38

package apiserver

import (
	"context"

	genericapiserver "k8s.io/apiserver/pkg/server"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
)

func untilSignal() context.Context { return genericapiserver.SetupSignalContext() }

func addFeatureMetrics() { utilfeature.DefaultMutableFeatureGate.AddMetrics() }
