// Package incident tells who made the changes in a cluster's history, and folds
// them into the few things that people and tools did.
package incident

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/history"
	"github.com/spannerstore/spannerstore/internal/kubekeys"
	"github.com/spannerstore/spannerstore/internal/revision"
	"github.com/spannerstore/spannerstore/internal/table"
)

// Change is one key's change.
type Change struct {
	stored.Location
	Revision revision.Revision
	// Before and After are nil where the key is absent. A change made with SQL has neither.
	Before, After *stored.Object
	// Restore is that of the history.Change.
	Restore revision.Revision
}

// Opener decodes the changes of one cluster.
type Opener struct {
	Prefix string
	// Keyring may be nil.
	Keyring *stored.Keyring
}

// Locate returns the object that a key of the cluster is for.
func (o Opener) Locate(key string) stored.Location {
	return stored.Locate(strings.TrimPrefix(key, o.Prefix))
}

// Open returns a change with its objects.
func (o Opener) Open(ctx context.Context, raw history.Change) Change {
	c := Change{Location: o.Locate(raw.Key), Revision: raw.Revision, Restore: raw.Restore}
	if !raw.External && raw.Kind != table.Created {
		c.Before = o.Keyring.Open(ctx, c.Resource, raw.Key, raw.Previous)
	}
	if !raw.External && raw.Kind != table.Deleted {
		c.After = o.Keyring.Open(ctx, c.Resource, raw.Key, raw.Value)
	}
	return c
}

// Verb is what a change did, as a person would say it.
type Verb string

// The verbs. A deletion begins with its request, and an object with finalizers is removed later.
const (
	Created Verb = "created"
	Changed Verb = "changed"
	Deleted Verb = "deleted"
	Edited  Verb = "edited with SQL"
)

// Verb counts every change to an object that is being deleted as a part of that deletion.
func (c Change) Verb() Verb {
	if c.Before != nil && c.After.Terminating() {
		return Deleted
	}
	return c.verbOfKey()
}

// verbOfKey is what a watch would say, to which only the removal of the key is a deletion.
func (c Change) verbOfKey() Verb {
	switch {
	case c.Before == nil && c.After == nil:
		return Edited
	case c.Before == nil:
		return Created
	case c.After == nil:
		return Deleted
	default:
		return Changed
	}
}

func (c Change) time() time.Time { return c.Revision.Timestamp().Time() }

// object returns the latest version that there is.
func (c Change) object() *stored.Object {
	if c.After != nil {
		return c.After
	}
	return c.Before
}

// ShowsReconfiguration reports whether an apiserver has started, or a value has moved to another encryption key.
func (c Change) ShowsReconfiguration() bool {
	switch {
	case c.After == nil:
		return false
	case kubekeys.IsApiserverIdentity(c.Key()):
		return c.After.Encrypted() || c.After.Text("spec", "holderIdentity") != c.Before.Text("spec", "holderIdentity")
	default:
		return c.Before != nil && c.After.Key != c.Before.Key
	}
}

// AddDeletedDefinition keeps a kind known after its definition is gone, so that an owner of that kind is not taken to exist.
func (c Change) AddDeletedDefinition(catalog stored.Catalog) {
	if _, known := catalog[c.Name]; c.Resource == stored.CustomResourceDefinitions && c.verbOfKey() == Deleted && !known {
		catalog.AddCustom(c.Name, c.Before)
	}
}

// Author is who made a change, as far as the data says.
type Author struct {
	// Manager is the field manager, or else the client that the audit log names.
	Manager string `json:"manager,omitempty"`
	// User comes from the audit log.
	User string `json:"user,omitempty"`
	// status means that the change came through the status subresource.
	status bool
}

func (a Author) String() string {
	switch {
	case a.User == "":
		return a.Manager
	case a.Manager == "":
		return a.User
	default:
		return a.User + " with " + a.Manager
	}
}

func (a Author) isCluster() bool { return a.status || stored.IsComponent(a.Manager) }

// IsOneOf reports whether a field manager has one of some names. "kubectl" includes "kubectl-patch" and the like.
func IsOneOf(manager string, names []string) bool {
	return manager != "" && slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(normalize(manager)+"-", normalize(name)+"-") })
}

// AuthorOf returns who made a change. The log may be nil.
func AuthorOf(c Change, log *AuditLog) Author {
	if c.Restore != 0 || c.isImported() {
		return Author{Manager: ownName}
	}
	entry := managerOf(c)
	author := Author{Manager: entry.Manager, status: entry.Subresource == "status"}
	if request, found := log.find(c, author); found {
		author.User, author.status = request.user, request.status
		if author.Manager == "" {
			author.Manager = request.client
		}
	}
	// Helm spells its name in two ways. An encrypted record of a release shows no manager, but only Helm writes one.
	if author.Manager == "Helm" || author.Manager == "" && isHelmRecord(c.Location) && c.Verb() != Deleted {
		author.Manager = helm
	}
	return author
}

// clockSkew is how far an apiserver's clock may be from Spanner's, for a manager's entry to explain a change.
const clockSkew = time.Minute

// ownName stands for a restore or an import.
const ownName = "spannerstore"

// isImported reports whether a change creates an object with an old creation time, which no apiserver does.
func (c Change) isImported() bool {
	created := c.After.Meta().CreationTimestamp
	return c.Before == nil && !created.IsZero() && c.time().Sub(created.Time) > clockSkew
}

// earlier returns the same manager's entry before the change, or nil.
func (c Change) earlier(entry metav1.ManagedFieldsEntry) *metav1.ManagedFieldsEntry {
	for _, e := range c.Before.Meta().ManagedFields {
		if e.Manager == entry.Manager && e.Operation == entry.Operation && e.Subresource == entry.Subresource && e.APIVersion == entry.APIVersion {
			return &e
		}
	}
	return nil
}

// managerOf returns the entry of managedFields that a change made or renewed. A deletion
// leaves none, and neither does a manager that only removes fields of others.
func managerOf(c Change) metav1.ManagedFieldsEntry {
	if c.After == nil || c.After.Terminating() && !c.Before.Terminating() {
		return metav1.ManagedFieldsEntry{}
	}
	var unrenewed []metav1.ManagedFieldsEntry
	for _, entry := range c.After.Meta().ManagedFields {
		switch earlier := c.earlier(entry); {
		case entry.Time == nil:
			unrenewed = append(unrenewed, entry)
		case c.time().Sub(entry.Time.Time).Abs() > clockSkew:
		case earlier == nil, earlier.Time.Before(entry.Time):
			return entry
		case earlier.Time.Equal(entry.Time):
			unrenewed = append(unrenewed, entry)
		}
	}
	// An entry's time has only seconds, so a second write within one does not renew it. An entry for /scale has no time.
	if unrenewed == nil {
		return metav1.ManagedFieldsEntry{}
	}
	set := slices.DeleteFunc(stored.Differences(c.Before, c.After), func(d stored.Difference) bool { return d.After == nil && !d.IsItem() })
	for _, entry := range unrenewed {
		if hasAny(stored.FieldsOf(entry), set) {
			return entry
		}
	}
	return metav1.ManagedFieldsEntry{}
}

// keepsWhatPeopleSet reports whether a change is known to have left alone the labels, the replicas, and all else that people had set.
func (c Change) keepsWhatPeopleSet() bool {
	_, people := c.Before.Managers()
	tracked := len(c.Before.Meta().ManagedFields) > 0
	// Scaling to zero leaves no manager either.
	scaled := !reflect.DeepEqual(fieldOf(c.Before, "spec", "replicas"), fieldOf(c.After, "spec", "replicas"))
	return tracked && !scaled && maps.Equal(c.Before.Meta().Labels, c.After.Meta().Labels) &&
		!hasAny(stored.FieldsOf(people...), stored.Differences(c.Before, c.After))
}

func fieldOf(object *stored.Object, path ...string) any {
	field, _, _ := unstructured.NestedFieldNoCopy(object.Fields(), path...) // Another type counts as absent.
	return field
}

func hasAny(set stored.FieldSet, differences []stored.Difference) bool {
	return slices.ContainsFunc(differences, func(d stored.Difference) bool { return set.Has(d.Path) })
}
