package spannerstore

import (
	"errors"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/apis/example"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/storage"
	storageerrors "k8s.io/apiserver/pkg/storage/errors"

	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit"
	"github.com/spannerstore/spannerstore/internal/testkit/fakespanner"
	"github.com/spannerstore/spannerstore/internal/testkit/pods"
	"github.com/spannerstore/spannerstore/internal/tuning"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestStatusesThatUpstreamMakesOfOurErrors(t *testing.T) {
	for cause, want := range map[error]struct {
		code int32
		// retried is whether client-go sends the request again by itself.
		retried bool
	}{
		table.ErrKeyTooLong:         {code: http.StatusBadRequest},
		table.ErrValueTooLarge:      {code: http.StatusRequestEntityTooLarge},
		table.ErrOverloaded:         {http.StatusTooManyRequests, true},
		table.ErrBelowFloor:         {code: http.StatusGone},
		table.ErrVersionsExpired:    {code: http.StatusGone},
		&revision.FutureError{}:     {http.StatusGatewayTimeout, true},
		ErrUnknownOutcome:           {code: http.StatusInternalServerError},
		ErrClosed:                   {code: http.StatusInternalServerError},
		errors.New("anything else"): {code: http.StatusInternalServerError},
	} {
		err := translate(t.Context(), cause)
		for verb, interpreted := range map[string]error{
			"get":    storageerrors.InterpretGetError(err, pods.Resource, "a"),
			"list":   storageerrors.InterpretListError(err, pods.Resource),
			"watch":  storageerrors.InterpretWatchError(err, pods.Resource, "a"),
			"create": storageerrors.InterpretCreateError(err, pods.Resource, "a"),
			"update": storageerrors.InterpretUpdateError(err, pods.Resource, "a"),
			"delete": storageerrors.InterpretDeleteError(err, pods.Resource, "a"),
		} {
			require.Equal(t, want.code, responsewriters.ErrorToAPIStatus(interpreted).Code, "%s: %v", verb, cause)
			_, retried := apierrors.SuggestsClientDelay(interpreted)
			require.Equal(t, want.retried, retried, "%s: %v", verb, cause)
		}
	}
}

func TestEveryCallAfterCloseIsErrClosed(t *testing.T) {
	backend := openBackend(t, Config{}, tuning.Tuning{})
	s, ctx, key := podStore(t, backend), t.Context(), pods.Key("a")
	created := pods.Create(t, s, "a", "")
	backend.Close()
	for name, call := range map[string]func() error{
		"Get":     func() error { return s.Get(ctx, key, storage.GetOptions{}, &example.Pod{}) },
		"GetList": func() error { return s.GetList(ctx, "/pods/", pods.Everything(""), &example.PodList{}) },
		"Create":  func() error { return s.Create(ctx, pods.Key("b"), pods.Pod("b", ""), nil, 0) },
		"Update": func() error {
			return s.GuaranteedUpdate(ctx, key, &example.Pod{}, false, nil, pods.ReplaceWith(pods.Pod("a", "new"), 0), nil)
		},
		"Delete": func() error {
			return s.Delete(ctx, key, &example.Pod{}, nil, storage.ValidateAllObjectFunc, nil, storage.DeleteOptions{})
		},
		"Watch":   func() error { _, err := s.Watch(ctx, "/pods/", pods.Everything("1")); return err },
		"Stats":   func() error { _, err := s.Stats(ctx); return err },
		"Ping":    func() error { return backend.Ping(ctx) },
		"Compact": func() error { return backend.Compact(ctx, int64(pods.RevisionOf(created))) },
	} {
		require.ErrorIs(t, call(), ErrClosed, name)
	}
}

func TestLostReplyIsErrUnknownOutcome(t *testing.T) {
	testkit.QuietLogs(t)
	testkit.InVirtualTime(t, func(t *testing.T) {
		fake, s := simulatedStore(t, Hooks{})
		fake.SetFaults(fakespanner.Faults{LoseReply: 1})
		require.ErrorIs(t, s.Create(t.Context(), pods.Key("a"), pods.Pod("a", ""), nil, 0), ErrUnknownOutcome)
		require.Len(t, pods.List(t, s).Items, 1)
	})
}

func TestEmptyDatabaseIsErrUnusableSchema(t *testing.T) {
	name, err := spannerdb.ParseName(spannertest.DatabaseName(t))
	require.NoError(t, err)
	require.NoError(t, spannerdb.CreateDatabase(t.Context(), name))
	_, err = Open(t.Context(), Config{Database: name.String()})
	require.ErrorIs(t, err, ErrUnusableSchema)
}
