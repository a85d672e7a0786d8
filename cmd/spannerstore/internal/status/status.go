// Package status finds out what is in a database, and what is wrong with it.
package status

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/objects"
	"github.com/spannerstore/spannerstore/internal/check"
	"github.com/spannerstore/spannerstore/internal/clusters"
	"github.com/spannerstore/spannerstore/internal/engine"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/spannerdb"
	"github.com/spannerstore/spannerstore/internal/table"
)

// backlogLimit is the most expired objects that are counted.
const backlogLimit = 10000

// ReadSchema begins the observations with those that need no usable schema.
func ReadSchema(ctx context.Context, name spannerdb.Name) (*Observations, error) {
	state, err := spannerdb.InspectSchema(ctx, name)
	return &Observations{database: name, Schema: state}, err
}

// Contents are the objects in a database.
type Contents struct {
	Activity
	Prefix    string     `json:"prefix"`
	Resources []Resource `json:"resources"`
	// Elsewhere counts the objects under other prefixes.
	Elsewhere     int64     `json:"objectsUnderOtherPrefixes"`
	ExpiryBacklog int       `json:"expiryBacklog"`
	Clusters      []Cluster `json:"clusters"`
	// Dropped are the prefixes that stay closed until a command opens them.
	Dropped []string `json:"dropped,omitempty"`
}

// Cluster is the size of one cluster.
type Cluster struct {
	Prefix  string `json:"prefix"`
	Objects int64  `json:"objects"`
	Bytes   int64  `json:"bytes"`
	// State is vacant for keys that belong to no cluster.
	State engine.State `json:"state"`
}

// Resource is the size of one resource.
type Resource struct {
	Resource string `json:"resource"`
	Objects  int64  `json:"objects"`
	Bytes    int64  `json:"bytes"`
}

// ReadContents completes the observations. It measures every cluster, and the resources under one prefix.
func (o *Observations) ReadContents(ctx context.Context, database *engine.Engine, prefix string) (c Contents, err error) {
	all, err := database.Inspect(ctx, "/")
	if err != nil {
		return c, err
	}
	o.Revisions, o.records = all.Revisions, all.Records()
	o.awaiting = all.Awaiting()
	if o.expiring, err = all.Expiring(ctx, backlogLimit); err != nil {
		return c, err
	}
	c = Contents{Prefix: prefix, Resources: []Resource{}, Clusters: []Cluster{}, ExpiryBacklog: o.expiredBefore(all.ReadAt)}
	for _, record := range o.records {
		if record.State == engine.Dropped && record.Grant != engine.Removed {
			c.Dropped = append(c.Dropped, record.Prefix)
		}
	}
	if o.exports, err = database.Exports(ctx); err != nil {
		return c, err
	}
	c.Activity = readActivity(ctx, all, prefix, o.exports)
	if err := c.measureClusters(ctx, all); err != nil {
		return c, err
	}
	err = c.measureResources(ctx, all)
	return c, err
}

// measureClusters counts each object under the narrowest prefix, as keys of no cluster may lie around one.
func (c *Contents) measureClusters(ctx context.Context, all *engine.Inspection) error {
	records, err := clusters.List(ctx, all)
	if err != nil {
		return err
	}
	for _, record := range records {
		cluster := Cluster{Prefix: record.Prefix, State: engine.State(record.Shown())}
		if cluster.Objects, cluster.Bytes, err = measure(ctx, all, table.Prefix(record.Prefix)); err != nil {
			return err
		}
		c.Elsewhere += cluster.Objects
		for i, outer := range slices.Backward(c.Clusters) {
			if strings.HasPrefix(cluster.Prefix, outer.Prefix) {
				c.Clusters[i].Objects -= cluster.Objects
				c.Clusters[i].Bytes -= cluster.Bytes
				c.Elsewhere -= cluster.Objects
				break
			}
		}
		c.Clusters = append(c.Clusters, cluster)
	}
	return nil
}

func (c *Contents) measureResources(ctx context.Context, all *engine.Inspection) error {
	found, err := objects.ResourcesUnder(ctx, c.Prefix, all.Present.First)
	if err != nil {
		return err
	}
	for _, stored := range found {
		resource := Resource{Resource: stored.Name}
		if resource.Objects, resource.Bytes, err = measure(ctx, all, stored.Keys); err != nil {
			return err
		}
		c.Resources = append(c.Resources, resource)
		c.Elsewhere -= resource.Objects
	}
	return nil
}

func measure(ctx context.Context, all *engine.Inspection, keys table.Range) (objects, bytes int64, err error) {
	if objects, err = all.Present.Count(ctx, keys); err != nil {
		return 0, 0, err
	}
	bytes, err = all.Size(ctx, keys)
	return objects, bytes, err
}

// Check fills the report of `spannerstore check`. It returns an error only if it could not get at the database.
func Check(ctx context.Context, report *check.Report, name spannerdb.Name, minRetention time.Duration, limits check.Limits) error {
	ctx, cancel := context.WithTimeout(ctx, check.Timeout)
	defer cancel()
	o, err := ReadSchema(ctx, name)
	if err != nil && !errors.Is(err, schema.ErrDialect) {
		return err
	}
	report.Record(check.Connection, name.Connection.String(), nil)
	report.Record(check.Dialect, "GoogleSQL", err)
	if err != nil {
		return nil
	}
	report.Record(check.VersionRetention, o.VersionRetention(), o.versionRetentionProblem(minRetention))
	report.Record(check.Schema, fmt.Sprintf("version %d", o.Schema.Version), o.SchemaProblem())
	if o.SchemaProblem() != nil {
		return nil
	}

	database, err := engine.Open(ctx, name)
	if err != nil {
		return err
	}
	o.Revisions = database.LastRevisions()
	database.Close()
	report.Record(check.StreamRetention, o.StreamRetention(), o.streamRetentionProblem())
	return check.ConnectAndProbe(ctx, report, name, limits)
}
