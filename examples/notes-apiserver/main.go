// Command notes-apiserver is a small API server that keeps one resource, Note,
// in Spanner. It has no authentication, so it listens on loopback only.
//
//	export SPANNER_EMULATOR_HOST=127.0.0.1:9010
//	go run ./examples/notes-apiserver --secure-port=8443 --storage-backend=spanner \
//	  --spanner-database=projects/p/instances/demo/databases/notes --spanner-create-schema
//	curl -k https://127.0.0.1:8443/apis/notes.example.com/v1/notes
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"
	"k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/util/compatibility"

	"github.com/spannerstore/spannerstore/options"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	if err := run(ctx, os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	etcd := genericoptions.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", codecs.LegacyCodec(groupVersion)))
	spanner := options.New(etcd)
	serving := genericoptions.NewSecureServingOptions().WithLoopback()
	serving.BindAddress = net.IPv4(127, 0, 0, 1)
	serving.ServerCert.CertDirectory = "" // Keeps the self-signed certificate in memory.

	flags := pflag.NewFlagSet("notes-apiserver", pflag.ExitOnError)
	flags.IntVar(&serving.BindPort, "secure-port", 8443, "The port to serve HTTPS on.")
	etcd.AddFlags(flags)
	spanner.AddFlags(flags)
	if err := flags.Parse(args); err != nil {
		return err
	}

	storage, err := spanner.Open(ctx)
	if err != nil {
		return err
	}
	defer storage.Close()
	etcd = storage.EtcdOptions()
	if err := errors.Join(etcd.Validate()...); err != nil {
		return err
	}

	config := server.NewConfig(codecs)
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	describeNotes(config)
	if err := etcd.ApplyTo(config); err != nil {
		return err
	}
	if err := storage.ApplyTo(config); err != nil {
		return err
	}
	return serve(ctx, config, serving)
}

func serve(ctx context.Context, config *server.Config, serving *genericoptions.SecureServingOptionsWithLoopback) error {
	if err := serving.MaybeDefaultWithSelfSignedCerts("localhost", nil, nil); err != nil {
		return err
	}
	if err := serving.ApplyToConfig(config); err != nil {
		return err
	}
	notes, err := config.Complete(nil).New("notes-apiserver", server.NewEmptyDelegate())
	if err != nil {
		return err
	}
	if err := installNotes(notes, config.RESTOptionsGetter); err != nil {
		return err
	}
	return notes.PrepareRun().RunWithContext(ctx)
}
