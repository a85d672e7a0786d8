package cli

import (
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

func newGet(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get (RESOURCE [NAME] | /KEY)",
		Short: "Print objects as they are stored, or as they were",
		Long: `Print an object as it is stored, decoded from protobuf, JSON or CBOR. Without a
name, print a List of the resource's objects in one namespace, or with -A in all.

An encrypted value cannot be decoded: the error names its provider and key.`,
		Example: `  spannerstore get deployments coredns -n kube-system
  spannerstore get nodes worker-1 -o json
  spannerstore get pods -A
  spannerstore get cm settings -n shop --at 20m

  # The stored bytes
  spannerstore get /registry/secrets/default/token -o raw | hexdump -C`,
		Args: takes(1, 2),
	}
	out := addOutput(cmd, formatYAML, formatRaw)
	selector := addListSelector(cmd, g)
	selector.from = addTimeFlag(cmd, "at", "read the past")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withTarget(cmd, args, func(cluster *engine.Inspection, named target) error {
			past := cluster.Past
			if named.resource != nil && named.name == nil {
				return printList(cmd, selector, past, selector.inDefaultNamespace(named), out.format)
			}
			row, err := selector.object(cmd.Context(), past, named)
			if err != nil {
				return err
			}
			rendered, err := render(row, out.format)
			if err != nil {
				return fmt.Errorf("%s: %w; -o raw prints its bytes", printable(row.Key), err)
			}
			_, err = cmd.OutOrStdout().Write(rendered)
			return err
		})
	}
	return cmd
}

func render(row *table.Row, as format) ([]byte, error) {
	if as == formatRaw {
		return row.Value, nil
	}
	object, err := decodeAt(row.Value, row.Revision)
	if err != nil {
		return nil, err
	}
	if as == formatYAML {
		return yaml.Marshal(object.Object)
	}
	indented, err := json.MarshalIndent(object.Object, "", "    ")
	return append(indented, '\n'), err
}

// decodeAt adds the resourceVersion, which is never part of the stored value.
// The change stream does not give that of an old value.
func decodeAt(value []byte, rev revision.Revision) (*unstructured.Unstructured, error) {
	object, err := stored.Decode(value)
	if err != nil {
		return nil, err
	}
	if rev != 0 {
		object.SetResourceVersion(strconv.FormatInt(int64(rev), 10))
	}
	return object, nil
}
