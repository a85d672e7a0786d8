// Command spannerstore sets up, migrates, backs up and inspects a Spanner
// database that stores Kubernetes state.
package main

import (
	"os"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/cli"
)

func main() {
	os.Exit(cli.Main())
}
