package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spannerstore/spannerstore/internal/cutover"
	"github.com/spannerstore/spannerstore/internal/table"
)

// This file has the checks that a cutover can close the source, and harms nobody else by that.

const theOtherWay = "to move its cluster, stop the apiservers, and finish with `spannerstore import` without --follow"

func (c *cutoverChecks) checkClosing(ctx context.Context) (string, error) {
	if _, err := c.verifiedCheckpoint(ctx); err != nil {
		return "", err
	}
	if err := cmp.Or(c.etcd.CheckMayLiftAlarms(ctx), c.checkNothingLeftOut(ctx), c.checkOneSegment(ctx)); err != nil {
		return "", err
	}
	if err := cutover.CheckOpen(ctx, c.database, c.etcd, c.target.Prefix); errors.Is(err, cutover.ErrClosedByOthers) {
		return "", fmt.Errorf("%w; either it is damaged, or its cluster has moved elsewhere: check --database, and `etcdctl alarm list`", err)
	} else if err != nil {
		return "", err
	}
	if IsAheadOfSpanner(c.database, c.etcd.Revision()) {
		return "", fmt.Errorf("etcd's revision is above the database's, so clients that go on running would miss changes; %s", theOtherWay)
	}
	return "the etcd that is being followed, with no keys outside the copy", nil
}

// checkNothingLeftOut refuses an etcd with keys that the copy lacks, whose writers would be shut out.
func (j *importJob) checkNothingLeftOut(ctx context.Context) error {
	for _, outside := range (table.Range{}).Without(table.Prefix(j.keys.from)) {
		key, err := j.etcd.FirstKey(ctx, outside)
		if key == compactionKey {
			key, err = j.etcd.FirstKey(ctx, outside.After(key))
		}
		if err != nil {
			return err
		}
		if key != "" {
			return fmt.Errorf("etcd has keys outside %s, such as %.200q, and closing it would stop whoever writes there; "+
				"to move only the cluster under %[1]s, stop its apiservers, and finish with `spannerstore import` without --follow. "+
				"If those keys are leftovers that nobody uses, you can delete them instead", j.keys.from, key)
		}
	}
	return nil
}

// checkOneSegment refuses a copy of all of an etcd that has keys under several first segments. It needs a call for each.
func (c *cutoverChecks) checkOneSegment(ctx context.Context) error {
	var prefixes []string
	for rest := table.Prefix(c.keys.from); !rest.Empty() && len(prefixes) < 2; {
		key, err := c.etcd.FirstKey(ctx, rest)
		if key == "" {
			return err
		}
		rest = rest.After(key)
		if segment := table.FirstSegment(key); segment != "" {
			rest.Start = table.Prefix(table.TenantPrefix(segment)).End
			if !slices.Contains(companions, segment) {
				prefixes = append(prefixes, table.TenantPrefix(segment))
			}
		}
	}
	return checkUnshared(prefixes)
}

func checkUnshared(clusters []string) error {
	if len(clusters) < 2 {
		return nil
	}
	return fmt.Errorf("this etcd is shared, as it has keys under %s, and closing it would stop all who use it; "+
		"to move one cluster, import it with --prefix, stop its apiservers, and finish with `spannerstore import` without --follow", listed(clusters))
}
