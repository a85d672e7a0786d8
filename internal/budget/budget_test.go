package budget

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/testkit"
)

func unheard(float64) {}

func TestNoAccountPassesItsShareNorAllTheWhole(t *testing.T) {
	pool := NewPool(10, 6)
	a, b := pool.NewAccount(unheard).NewClaim(), pool.NewAccount(unheard).NewClaim()
	require.False(t, a.TryResize(7))
	require.True(t, a.TryResize(6))
	require.False(t, b.TryResize(5))
	require.True(t, b.TryResize(4))
	a.Shrink(4)
	require.NoError(t, b.Await(t.Context(), 100))
	require.EqualValues(t, 6, b.Bytes())
}

func TestAccountsTakeTurnsForAFullPool(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		pool, served := NewPool(100, 100), make(chan string, 11)
		loud, quiet, blocking := pool.NewAccount(unheard), pool.NewAccount(unheard), pool.NewAccount(unheard).NewClaim()
		require.True(t, blocking.TryResize(100))
		ask := func(name string, account *Account) {
			claim := account.NewClaim()
			assert.NoError(t, claim.Await(t.Context(), 10))
			served <- name
		}
		for range 9 {
			go ask("loud", loud)
		}
		synctest.Wait()
		go ask("quiet", quiet)
		synctest.Wait()
		require.True(t, blocking.account.Contended())
		for _, want := range []string{"loud", "quiet", "loud"} {
			blocking.Shrink(blocking.Bytes() - 10)
			synctest.Wait()
			require.Equal(t, want, <-served)
		}
		blocking.Release()
		synctest.Wait()
		require.False(t, loud.Contended())
	})
}

func TestClaimThatGivesUpHoldsNothing(t *testing.T) {
	testkit.InVirtualTime(t, func(t *testing.T) {
		pool, held := NewPool(10, 10), 0.0
		first, second := pool.NewAccount(unheard).NewClaim(), pool.NewAccount(func(bytes float64) { held += bytes }).NewClaim()
		require.True(t, first.TryResize(8))
		require.True(t, second.TryResize(2))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, second.Await(ctx, 5), context.DeadlineExceeded)
		require.Zero(t, held)
		first.Release()
		require.True(t, second.TryResize(10))
	})
}
