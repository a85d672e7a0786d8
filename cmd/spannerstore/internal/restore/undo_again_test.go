package restore

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
	"github.com/spannerstore/spannerstore/internal/revision"
)

func TestUndoingTheNewestActionAgainAndAgainRetracesEveryState(t *testing.T) {
	const actions = 6
	simulate(t, func(t *testing.T, c cluster) {
		for seed := range uint64(20) {
			random, namespace := rand.New(rand.NewPCG(seed, 3)), fmt.Sprint("shop", seed)
			key, web := "deployments/"+namespace+"/web", storedtest.New("apps/v1 Deployment", "web", "1")
			var states []settings
			var revisions []revision.Revision
			for state := (settings{"web image": "first"}); len(states) <= actions; {
				web = web.By(fmt.Sprint("tool", len(states)), state.patch("web"))
				states, revisions = append(states, maps.Clone(state)), append(revisions, c.put(key, web))
				for range 1 + random.IntN(4) {
					// With so few values, fields come back to ones that they have had.
					setting := "web " + settingNames[random.IntN(len(settingNames))]
					if state[setting] = fmt.Sprint("value", random.IntN(3)); state[setting] == "value0" && !strings.HasSuffix(setting, "image") {
						delete(state, setting)
					}
				}
			}
			for newest := actions; newest > 0; {
				kept := max(0, newest-1-random.IntN(2))
				c.restore(under(key, revisions[kept]).until(revisions[newest]))
				require.Equal(t, states[kept], c.settings(namespace), "seed %d, from state %d to %d of %v", seed, newest, kept, states)
				newest = kept
				time.Sleep(time.Minute)
			}
		}
	})
}

func TestAValueThatSomeoneHasSetAgainIsLeft(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "configmaps/shop/settings"
		bad := settingsMap.By("bad", `{data: {colour: red}}`)
		before, until := c.put(key, settingsMap), c.put(key, bad)
		c.put(key, bad.By("alice", `{data: {colour: green}}`))
		again := bad.By("bob", `{data: {colour: red, shape: round}}`)
		setAgain, resized := c.put(key, again), c.put(key, again.By("carol", `{data: {size: large}}`))
		c.restore(under(key, setAgain).until(resized))

		require.Regexp(t, `^skip .*changed again since: data.colour`, c.steps(under(key, before).until(until))[0])
	})
}

func TestAFieldThatTookAnothersPlaceIsUndoneAfterItsLaterChange(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "poddisruptionbudgets/shop/web"
		good := storedtest.New("policy/v1 PodDisruptionBudget", "web", "1").By("installer", `{spec: {minAvailable: 1}}`)
		bad := good.By("bad", `{spec: {minAvailable: null, maxUnavailable: 1}}`)
		before, until, later := c.put(key, good), c.put(key, bad), c.put(key, bad.By("alice", `{spec: {maxUnavailable: 2}}`))
		require.Contains(t, c.steps(under(key, before).until(until))[0], "Undo the later change first")

		c.restore(under(key, until).until(later))
		c.restore(under(key, before).until(until))
		require.Equal(t, stored.Map{"minAvailable": int64(1)}, stored.NewObject([]byte(c.contents()[key])).Fields()["spec"])
	})
}
