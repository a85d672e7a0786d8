package restore

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// wave is a stage and a rank within it. Each wave is committed before the next is sent.
type wave [2]byte

// The stages up to deepestStage count the owners above an object. A dependent
// that came before its owner would be deleted, and the owner remembered as absent.
const (
	deepestStage = 100 + iota
	// opaqueStage follows, as any object may own an encrypted one.
	opaqueStage
	// namespaceStage is late because no controller can write in a namespace that
	// does not exist. So none races the restore to create an owner's dependents.
	namespaceStage
	// deletionStage is last, so that an interrupted restore has taken nothing away.
	deletionStage
)

var opaqueWave = wave{opaqueStage}

func (o *owners) waveOf(location stored.Location, action Action, metadata *metav1.PartialObjectMetadata) wave {
	if _, owns := o.returning[metadata.UID]; location.Resource == stored.Namespaces && action == Revive && !owns {
		return wave{namespaceStage}
	}
	stage := o.depth(metadata.OwnerReferences)
	switch name := location.Resource.Name; {
	case holdsObjects(location.Resource):
		// If it is being deleted, that has to stop before its objects return.
		return wave{stage, 0}
	case name == "serviceaccounts", name == "persistentvolumeclaims":
		// Controllers delete a token without its account, and reclaim a volume without its claim.
		return wave{stage, 1}
	default:
		return wave{stage, 2}
	}
}

// depth returns the length of the longest chain of returning owners. A cycle ends at deepestStage.
func (o *owners) depth(references []metav1.OwnerReference) (depth byte) {
	for ; depth < deepestStage; depth++ {
		var above []metav1.OwnerReference
		level := sets.New[types.UID]()
		for _, reference := range references {
			if own, returns := o.returning[reference.UID]; returns && !level.Has(reference.UID) {
				level.Insert(reference.UID)
				above = append(above, own...)
			}
		}
		if references = above; level.Len() == 0 {
			break
		}
	}
	return depth
}

// deletionWave takes namespaces and owners before the objects that controllers would create again for them.
func deletionWave(location stored.Location, value []byte) wave {
	switch {
	case location.Resource == stored.Namespaces:
		return wave{deletionStage, 0}
	case location.Resource == stored.CustomResourceDefinitions:
		return wave{deletionStage, 3}
	case len(readable(value).OwnerReferences) > 0:
		return wave{deletionStage, 2}
	default:
		return wave{deletionStage, 1}
	}
}
