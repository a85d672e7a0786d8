package objects

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

var errEditedWithSQL = errors.New("its next change was made with SQL, so its value is known only within version retention")

// state returns keys as they are at the query's time. The caller closes it.
func (s *Selection) state(ctx context.Context) (*history.State, error) {
	switch {
	case s.File != nil:
		return history.StateOf(s.File, s.Contains), nil
	case s.From == nil:
		return s.Cluster.Current(s.Contains), nil
	default:
		return s.Cluster.StateAt(ctx, s.At, s.Contains)
	}
}

// Rows visits the selected rows in key order. It tells leftOut of each whose value at the query's time is unknown.
func (s *Selection) Rows(ctx context.Context, leftOut func(key string, why error), visit func(table.Row) error) error {
	state, err := s.state(ctx)
	if err != nil {
		return err
	}
	defer state.Close()
	for row, err := range state.Rows(ctx, s.Bounds()) {
		if err != nil {
			return err
		}
		if row.Unknown {
			leftOut(row.Key, errEditedWithSQL)
		} else if err := visit(row.Row); err != nil {
			return err
		}
	}
	return nil
}

// Row returns the one object that is named. Here even a key that ends in a slash stands for itself.
func (s *Selection) Row(ctx context.Context) (*table.Row, error) {
	if s.Key() != "" {
		s.One = []string{s.Key()}
	}
	if s.One == nil {
		return nil, errNotOneObject
	}
	state, err := s.state(ctx)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	var tried []string
	for _, key := range s.One {
		switch row, err := state.Get(ctx, key); {
		case err != nil:
			return nil, err
		case row != nil && row.Unknown:
			return nil, fmt.Errorf("%s: %w", stored.Printable(key), errEditedWithSQL)
		case row != nil:
			return &row.Row, nil
		}
		tried = append(tried, stored.Printable(key))
	}
	if s.File != nil {
		return nil, fmt.Errorf("the file has no object at %s; `spannerstore ls --from FILE` shows what it has", strings.Join(tried, " or "))
	}
	if s.From != nil {
		return nil, fmt.Errorf("there was no object at %s then; `spannerstore history` shows when there was", strings.Join(tried, " or "))
	}
	return nil, fmt.Errorf("there is no object at %s; `spannerstore ls` shows what there is", strings.Join(tried, " or "))
}

// Since returns At, or the start of the cluster's history if that is later.
func (s *Selection) Since() revision.Revision { return max(s.At, s.Cluster.Earliest()) }
