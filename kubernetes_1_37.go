//go:build !kubernetes1.38

package spannerstore

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/storagebackend"

	"github.com/spannerstore/spannerstore/internal/table"
)

// This file and its twin contain all that differs between the two minors of k8s.io/apiserver.

func compressionRuleOf(storagebackend.ConfigForResource) compressionRule { return compressionRule{} }

func omitsPrevious(storage.ListOptions) bool { return false }

func invalidGetVersion(err error) error {
	return apierrors.NewBadRequest(fmt.Sprintf("invalid resource version: %v", err))
}

// conflictMetric is the error that a conflict is counted with.
func conflictMetric() error { return nil }

func (s *store) notFound(_ context.Context, key string) error {
	return storage.NewKeyNotFoundError(key, 0)
}

// confirmAbsence follows a get that found nothing. It returns the row after all, or the error.
func (s *store) confirmAbsence(ctx context.Context, key string) (*table.Row, error) {
	return nil, s.notFound(ctx, key)
}
