package harmless

import (
	"context"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	giveKeys        = "give the apiservers' --encryption-provider-config"
	useNewerRelease = "use a release of spannerstore that knows the cluster's version of Kubernetes"
)

// object is a row of the original.
type object struct {
	*stored.Object
	stored.Location
	key string
	// kind is "Kind.group", or empty if the value is no Kubernetes object.
	kind string
}

// mayStayEncrypted has the kinds of the resources whose values no rule looks into.
var mayStayEncrypted = map[stored.Resource]string{stored.Secrets: "Secret", stored.ConfigMaps: "ConfigMap"}

// open refuses a value that an apiserver could read and the rules cannot.
func (o Options) open(ctx context.Context, row table.Row) (object, error) {
	found := object{key: row.Key, Location: stored.Locate(strings.TrimPrefix(row.Key, o.EtcdPrefix+"/"))}
	found.Object = o.Keyring.Open(ctx, found.Resource, row.Key, row.Value)
	switch {
	case stored.EncodingOf(found.Value) == stored.Compressed:
		return found, found.refusal("this build cannot decompress it", useNewerRelease)
	case !found.Sealed():
		found.kind = found.Meta().GroupVersionKind().GroupKind().String()
	case mayStayEncrypted[found.Resource] != "":
		found.kind = mayStayEncrypted[found.Resource]
	default:
		return found, found.refusal("it is encrypted under a key that was not given", giveKeys)
	}
	return found, nil
}

func (o object) refusal(cause, advice string) error {
	return fmt.Errorf("cannot put %s in a harmless copy, as %s, so nothing was written; %s", stored.ShellWord(o.key), cause, advice)
}
