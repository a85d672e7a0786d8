// Command kube-apiserver is the Kubernetes API server, with Cloud Spanner as a
// second choice for --storage-backend.
package main

import (
	"os"

	"k8s.io/component-base/cli"

	"github.com/spannerstore/spannerstore/apiserver"
)

func main() {
	os.Exit(cli.Run(apiserver.NewCommand()))
}
