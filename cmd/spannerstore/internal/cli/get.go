package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

func newGet(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get (RESOURCE [NAME] | /KEY)",
		Short: "Print objects as they are stored, or as they were",
		Long: `Print an object as it is stored, decoded from protobuf, JSON or CBOR. Without a
name, print a List of the resource's objects in one namespace, or with -A in all.

An encrypted value needs --encryption-provider-config. The values of Secrets are
hidden in a list of any other resource. With --from it needs no database.`,
		Example: `  spannerstore get deployments coredns -n kube-system
  spannerstore get nodes worker-1 -o json
  spannerstore get pods -A
  spannerstore get cm settings -n shop --at 20m
  spannerstore get secret login -n shop --from backup.db --encryption-provider-config keys.yaml

  # The stored bytes
  spannerstore get /registry/secrets/default/token -o raw | hexdump -C`,
		Args: takes(1, 2),
	}
	out := addOutput(cmd, formatYAML, formatRaw)
	selector := addListSelector(cmd, g)
	selector.from = addTimeFlag(cmd, "at", "read the past")
	selector.addFrom(cmd)
	selector.addEncryption(cmd)
	selector.addShowSecrets(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := selector.load(cmd.Context()); err != nil {
			return err
		}
		// Only the right prefix gives a key's resource, and with that its encryption keys.
		selector.wholeCluster = selector.keyring != nil
		return selector.withSelection(cmd, args, func(selected *objects.Selection) error {
			if selected.Resource == nil || selected.One != nil {
				return printObject(cmd, selected, out.format)
			}
			if selected.LacksNamespace() {
				selected.Start += metav1.NamespaceDefault + "/"
			}
			return printList(cmd, selected, out.format, selector.showSecrets || selected.Resource.Resource == stored.Secrets)
		})
	}
	return cmd
}

func printObject(cmd *cobra.Command, selected *objects.Selection, as format) error {
	row, err := selected.Row(cmd.Context())
	if err != nil {
		return err
	}
	text := row.Value
	if as != formatRaw {
		object, err := decodeRow(cmd, selected, *row)
		if err != nil {
			return fmt.Errorf("%s: %w; -o raw prints its bytes", printable(row.Key), err)
		}
		if text, err = render(object, as); err != nil {
			return err
		}
	} else if isTerminal(cmd.OutOrStdout()) && stored.Escaped(string(text)) != string(text) {
		return errors.New("the value is not plain text; send it to a file, or pipe it to `hexdump -C`")
	}
	_, err = cmd.OutOrStdout().Write(text)
	return err
}

// listSyntax is the text around the items of a List, so that each can be printed as it is read.
type listSyntax struct {
	open, first, next, indent, closeEmpty, close string
}

var listSyntaxes = map[format]listSyntax{
	formatYAML: {open: "apiVersion: v1\nkind: List\nitems:", first: "\n- ", next: "\n- ", indent: "\n  ", closeEmpty: " []\n", close: "\n"},
	formatJSON: {
		open:  "{\n    \"apiVersion\": \"v1\",\n    \"kind\": \"List\",\n    \"items\": [",
		first: "\n        ", next: ",\n        ", indent: "\n        ", closeEmpty: "]\n}\n", close: "\n    ]\n}\n",
	},
}

// printList prints the objects that can be decoded, and then fails if any could not.
func printList(cmd *cobra.Command, selected *objects.Selection, as format, showSecrets bool) error {
	syntax, known := listSyntaxes[as]
	if !known {
		return errors.New("-o raw prints one object; give its name")
	}
	before, end := syntax.open+syntax.first, syntax.open+syntax.closeEmpty
	printed, undecoded, hidden := 0, 0, 0
	leftOut := warnLeftOut(cmd)
	err := selected.Rows(cmd.Context(), leftOut, func(row table.Row) error {
		object, err := decodeRow(cmd, selected, row)
		if err != nil {
			undecoded++
			leftOut(row.Key, err)
			return nil
		}
		if !showSecrets && stored.HideSecrets(object) {
			hidden++
		}
		item, err := render(object, as)
		if err != nil {
			return err
		}
		_, err = io.WriteString(cmd.OutOrStdout(), before+strings.ReplaceAll(strings.TrimSuffix(string(item), "\n"), "\n", syntax.indent))
		printed++
		before, end = syntax.next, syntax.close
		return err
	})
	if err != nil {
		return err
	}
	if _, err := io.WriteString(cmd.OutOrStdout(), end); err != nil {
		return err
	}
	if hidden > 0 {
		cmd.PrintErrf("The secret values of %s are hidden. --show-secrets prints them.\n", countObjects(hidden))
	}
	if undecoded > 0 {
		return fmt.Errorf("%d of %d objects could not be decoded; `spannerstore ls` lists them all", undecoded, printed+undecoded)
	}
	if printed == 0 {
		cmd.PrintErrln("There are no objects under " + printable(selected.Start))
	}
	return nil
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

func decodeRow(cmd *cobra.Command, selected *objects.Selection, row table.Row) (*unstructured.Unstructured, error) {
	switch object := selected.Open(cmd.Context(), row.Key, row.Value); {
	case !object.Encrypted():
		return decodeAt(object.Value, row.Revision)
	case selected.Keyring == nil:
		return nil, fmt.Errorf("the value is encrypted with %s, so it needs --%s", object.Key, encryptionFlag)
	default:
		return nil, fmt.Errorf("the value is encrypted with %s, which the encryption configuration cannot decrypt", object.Key)
	}
}

// decodeAt adds the resourceVersion, which is never part of the stored value.
// rev is zero for an old value from the change stream, which does not record it.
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
