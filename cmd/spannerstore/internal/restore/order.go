package restore

import (
	"math"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/restore/rules"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// wave is a group of writes that may run in any order. Each wave is committed before the next is sent.
// Its first byte is a stage, and its second orders the waves of that stage.
type wave [2]byte

// The stages up to deepestStage count the owners above an object. The garbage collector
// would delete an object that came before its owner, and remember that owner as absent.
const (
	deepestStage = 100 + iota
	// encryptedStage follows, as any object may own an encrypted one.
	encryptedStage
	// namespaceStage is late because no controller can write in a namespace that
	// does not exist. So none races the restore to create an owner's dependents.
	namespaceStage
	// deletionStage is the last to write, so that an interrupted restore has taken nothing away.
	deletionStage
	skipStage
)

func waveOf(c rules.Case, verdict rules.Verdict) wave {
	stage := byte(min(verdict.Depth, deepestStage))
	switch {
	case verdict.Action == rules.Leave:
		return wave{skipStage}
	case verdict.MakesWay && len(verdict.Needs) == 0:
		// Two Services must never have one address, so this deletion cannot wait for the others.
		return wave{}
	case verdict.Action == rules.Delete:
		return deletionWave(c, stage)
	case c.Resource == stored.Namespaces && verdict.Action == rules.Revive && !c.Owner:
		return wave{namespaceStage}
	case verdict.Write.Encrypted():
		return wave{encryptedStage}
	case c.Resource.ContainsObjects(), c.Resource == stored.Volumes:
		// If a Namespace or a definition is being deleted, that has to stop before its objects return. A claim without its volume is Lost.
		return wave{stage, 0}
	case c.Resource == stored.ServiceAccounts, c.Resource == stored.Claims:
		// Pods need them.
		return wave{stage, 1}
	default:
		return wave{stage, 2}
	}
}

// deletionWave takes namespaces and owners before the objects that controllers would create again for them.
func deletionWave(c rules.Case, depth byte) wave {
	switch c.Resource {
	case stored.Namespaces:
		return wave{deletionStage, 0}
	case stored.CustomResourceDefinitions:
		return wave{deletionStage, math.MaxUint8}
	default:
		return wave{deletionStage, 1 + depth}
	}
}
