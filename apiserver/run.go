package apiserver

import (
	"context"
	"fmt"
	"strings"

	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-base/version"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kube-apiserver/app"
	kubeoptions "k8s.io/kubernetes/cmd/kube-apiserver/app/options"

	"github.com/spannerstore/spannerstore/options"
)

// run serves until ctx ends and the server has drained.
func run(ctx context.Context, kube *kubeoptions.ServerRunOptions, spanner *options.Options) error {
	if err := validateStorageFlags(kube, spanner); err != nil {
		return err
	}
	// Completing comes first: it adds the defaults to --watch-cache-sizes.
	opts, err := kube.Complete(ctx)
	if err != nil {
		return err
	}
	storage, err := spanner.Open(ctx)
	if err != nil {
		return err
	}
	defer storage.Close()
	opts.Etcd = storage.EtcdOptions()
	if errs := opts.Validate(); len(errs) > 0 {
		return utilerrors.NewAggregate(errs)
	}

	addFeatureMetrics()
	kube.GenericServerRunOptions.ComponentGlobalsRegistry.AddMetrics()
	if !spanner.Enabled() {
		return app.Run(ctx, opts)
	}
	klog.InfoS("Starting on Spanner", "version", version.Get(), "database", spanner.Config.Database)
	return runOnSpanner(ctx, opts, storage)
}

func validateStorageFlags(kube *kubeoptions.ServerRunOptions, spanner *options.Options) error {
	if err := spanner.Validate(); err != nil || !spanner.Enabled() {
		return err
	}
	// A proxy for etcd would get upstream's calls to the endpoint inside this
	// process, and none of the calls to Spanner.
	egress, err := egressselector.ReadEgressSelectorConfiguration(kube.EgressSelector.ConfigFile)
	if err != nil || egress == nil {
		return err
	}
	for _, selection := range egress.EgressSelections {
		if strings.EqualFold(selection.Name, egressselector.Etcd.String()) {
			return fmt.Errorf("--egress-selector-config-file has an %q selection, which --storage-backend=spanner cannot honour: remove that selection", selection.Name)
		}
	}
	return nil
}

// runOnSpanner is app.Run, but replaces the storage before it completes the configuration.
func runOnSpanner(ctx context.Context, opts kubeoptions.CompletedOptions, storage *options.Storage) error {
	var err error
	if opts.InformerName, err = cache.NewInformerName("kube-apiserver"); err != nil {
		return err
	}
	config, err := app.NewConfig(opts)
	if err != nil {
		return err
	}
	if err := useStorage(config, storage); err != nil {
		return err
	}
	completed, err := config.Complete()
	if err != nil {
		return err
	}
	chain, err := app.CreateServerChain(completed)
	if err != nil {
		return err
	}
	if err := storage.CheckOverrides(); err != nil {
		return err
	}
	prepared, err := chain.PrepareRun()
	if err != nil {
		return err
	}
	return prepared.Run(ctx)
}

// useStorage covers the three servers in the process, and custom resources.
func useStorage(config *app.Config, storage *options.Storage) error {
	core, extensions := &config.KubeAPIs.ControlPlane, config.ApiExtensions
	core.StorageFactory = storage.WrapStorageFactory(core.StorageFactory)
	for _, getter := range []*generic.RESTOptionsGetter{
		&core.Generic.RESTOptionsGetter,
		&extensions.GenericConfig.RESTOptionsGetter,
		&extensions.ExtraConfig.CRDRESTOptionsGetter,
	} {
		*getter = storage.WrapRESTOptionsGetter(*getter)
	}
	return storage.ApplyTo(&config.Aggregator.GenericConfig.Config)
}
