package cli

import (
	"errors"
	"path"
	"strings"

	"github.com/spf13/cobra"
)

// keyPrefix is the --prefix flag. It starts and ends with a slash, so that
// /registry never selects /registry2.
type keyPrefix string

const (
	// defaultCluster is kube-apiserver's default --etcd-prefix.
	defaultCluster keyPrefix = "/registry/"
	allClusters    keyPrefix = "/"
)

// addPrefix adds --prefix and --tenant, which locate resolves together.
func addPrefix(cmd *cobra.Command, initial keyPrefix) *keyPrefix {
	cmd.Flags().Var(&initial, "prefix", "the cluster's key prefix, which is its apiservers' --etcd-prefix")
	cmd.Flags().Var(new(tenantName), tenantFlag, "the tenant of the etcd endpoint that has the cluster")
	return &initial
}

// addRequiredPrefix is addPrefix for a command that must be told its cluster, by one of the two flags.
func addRequiredPrefix(cmd *cobra.Command) *keyPrefix {
	prefix := addPrefix(cmd, "")
	cmd.MarkFlagsOneRequired("prefix", tenantFlag)
	cmd.MarkFlagsMutuallyExclusive("prefix", tenantFlag)
	return prefix
}

func (p *keyPrefix) String() string { return string(*p) }
func (p *keyPrefix) Type() string   { return "prefix" }

// Set cleans the prefix as kube-apiserver does.
func (p *keyPrefix) Set(text string) error {
	text = strings.TrimSpace(text)
	// An unset shell variable must not select every cluster.
	if text == "" || strings.Contains(text, "\n") {
		return errors.New("give one prefix, such as /registry")
	}
	*p = keyPrefix(strings.TrimSuffix(path.Join("/", text), "/") + "/")
	return nil
}
