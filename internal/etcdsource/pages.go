package etcdsource

import (
	"cmp"
	"context"
	"fmt"
	"iter"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/spannerstore/spannerstore/internal/table"
)

const (
	// pageSize is the most keys that are read at once, as in kubectl's lists.
	pageSize = 500
	// kinePageSize is large because kine goes through all the keys that are left for each page.
	kinePageSize = 10_000
	// mostCounted is how many keys a page's range may have before the next one is narrower.
	mostCounted = 8 * pageSize
)

// Pager reads the keys under a prefix in ascending order, a page at a time.
//
// For each page, etcd counts all the keys in the range that was asked for. If every range reached to
// the end of the prefix, the time would grow with the square of the keys. So a range ends with a longer prefix.
type Pager struct {
	// Rest is the keys after the last page. It is empty at the end.
	Rest table.Range
	// Revision is the source's, when it answered with the last page.
	Revision int64

	reader *Reader
	prefix string
	// depth is how many bytes of Rest.Start are the prefix with which the next range ends.
	depth int
	// inRange counts the keys that have been read since a range last ended.
	inRange int
	leases  LeaseDeadlines
}

// Pages returns a pager of the keys under a prefix.
func (r *Reader) Pages(prefix string) *Pager {
	return &Pager{Rest: table.Prefix(prefix), reader: r, prefix: prefix, depth: len(prefix), leases: LeaseDeadlines{}}
}

// Next returns the next page, which may be empty even if more follow.
func (p *Pager) Next(ctx context.Context) ([]table.Row, error) {
	r, limit := p.reader, int64(pageSize)
	if r.isKine() {
		limit = kinePageSize
	}
	p.depth = min(p.depth, len(p.Rest.Start))
	asked := table.Range{Start: p.Rest.Start, End: table.Prefix(p.Rest.Start[:p.depth]).End}
	response, err := r.get(ctx, asked.Start, r.readAt(), clientv3.WithRange(asked.End), clientv3.WithLimit(limit))
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	p.Revision = response.Header.GetRevision()
	var page []table.Row
	more := response.More
	for _, kv := range response.Kvs {
		if key := string(kv.Key); key < p.Rest.Start {
			return nil, fmt.Errorf("the source returned the key %q out of order", key)
		} else if !asked.Contains(key) {
			more = false
			break
		}
		row, err := r.rowOf(ctx, kv, p.leases)
		if err != nil {
			return nil, cmp.Or(ctx.Err(), err)
		}
		page = append(page, row)
		p.Rest = p.Rest.After(row.Key)
	}
	p.inRange += len(page)
	switch {
	case !more:
		if p.inRange < pageSize/4 {
			p.depth = max(p.depth-1, len(p.prefix))
		}
		p.Rest.Start, p.inRange = asked.End, 0
	case response.Count > mostCounted && r.isEtcd() && len(page) > 0:
		p.depth = max(p.depth+1, sharedBytes(page[0].Key, page[len(page)-1].Key))
	}
	return page, nil
}

// sharedBytes returns the length of the longest prefix of both keys.
func sharedBytes(a, b string) (shared int) {
	for shared < min(len(a), len(b)) && a[shared] == b[shared] {
		shared++
	}
	return shared
}

// Entries yields the keys under prefix in ascending order, and ends after the first error.
func (r *Reader) Entries(ctx context.Context, prefix string) iter.Seq2[table.Row, error] {
	return func(yield func(table.Row, error) bool) {
		for pages := r.Pages(prefix); !pages.Rest.Empty(); {
			page, err := pages.Next(ctx)
			if err != nil {
				yield(table.Row{}, err)
				return
			}
			for _, row := range page {
				if !yield(row, nil) {
					return
				}
			}
		}
	}
}
