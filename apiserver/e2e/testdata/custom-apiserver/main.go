// Command custom-apiserver is an embedder's build. It shows each ConfigMap's
// storage key in an annotation, and finds Spanner at CUSTOM_ENDPOINT.
package main

import (
	"context"
	"os"

	"google.golang.org/api/option"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/component-base/cli"

	"github.com/spannerstore/spannerstore"
	"github.com/spannerstore/spannerstore/apiserver"
	"github.com/spannerstore/spannerstore/options"
)

func main() {
	os.Exit(cli.Run(apiserver.NewCommandWith(func(o *options.Options) {
		o.Config.ClientOptions = []option.ClientOption{option.WithEndpoint(os.Getenv("CUSTOM_ENDPOINT"))}
		o.Hooks = func(resource schema.GroupResource) spannerstore.Hooks {
			if resource.String() != "configmaps" {
				return spannerstore.Hooks{}
			}
			return spannerstore.Hooks{
				WrapWatchObject: noteKey,
				ListItemDecoded: func(_ context.Context, object runtime.Object, key string, _ int64) { noteKey(object, key) },
			}
		}
	})))
}

func noteKey(object runtime.Object, key string) runtime.Object {
	object.(metav1.Object).SetAnnotations(map[string]string{"example.com/key": key})
	return object
}
