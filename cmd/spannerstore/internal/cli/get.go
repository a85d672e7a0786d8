package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/revision"
)

func newGet(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get (RESOURCE [NAME] | /KEY)",
		Short: "Print objects as they are stored, or as they were",
		Long: `Print an object as it is stored, decoded from protobuf, JSON or CBOR. Without a
name, print a List of the resource's objects in one namespace, or with -A in all.

An encrypted value cannot be decoded: the error names its provider and key. The
values of Secrets are hidden in a list of any other resource.`,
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
	var showSecrets bool
	addShowSecrets(cmd, &showSecrets)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return selector.withTarget(cmd, args, func(cluster *engine.Inspection, named target) error {
			past := cluster.Past
			if named.resource != nil && named.name == nil {
				askedFor := showSecrets || named.resource.Resource == stored.Secrets
				return printList(cmd, selector, past, selector.inDefaultNamespace(named), out.format, askedFor)
			}
			row, err := selector.object(cmd.Context(), past, named)
			if err != nil {
				return err
			}
			if out.format == formatRaw {
				return printRaw(cmd, row.Value)
			}
			object, err := decodeAt(row.Value, row.Revision)
			if err != nil {
				return fmt.Errorf("%s: %w; -o raw prints its bytes", printable(row.Key), err)
			}
			rendered, err := render(object, out.format)
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(rendered)
			return err
		})
	}
	return cmd
}

// printRaw keeps from a terminal the bytes that would drive it.
func printRaw(cmd *cobra.Command, value []byte) error {
	if isTerminal(cmd.OutOrStdout()) && stored.Escaped(string(value)) != string(value) {
		return errors.New("the value is not plain text; send it to a file, or pipe it to `hexdump -C`")
	}
	_, err := cmd.OutOrStdout().Write(value)
	return err
}

func render(object *unstructured.Unstructured, as format) ([]byte, error) {
	if as == formatYAML {
		return stored.MarshalYAML(object.Object)
	}
	encoded, err := stored.MarshalJSON(object.Object)
	if err != nil {
		return nil, err
	}
	var indented bytes.Buffer
	err = json.Indent(&indented, append(encoded, '\n'), "", "    ")
	return indented.Bytes(), err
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
