package incident

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

const (
	// auditSkew allows for the difference between an apiserver's clock and Spanner's.
	auditSkew = 2 * time.Second
	// longestRequest is the apiserver's default timeout.
	longestRequest = time.Minute
)

// AuditLog is the successful writes in apiservers' audit logs.
type AuditLog struct {
	// first and last are the times of the events that were read, writes or not.
	first, last time.Time
	since       time.Time
	requests    map[target][]request
	// sorted means that each target's requests are in the order in which they ended.
	sorted bool
}

// target has no name for a whole collection, or for an object whose name was generated.
type target struct{ plural, namespace, name string }

type request struct {
	user, client, verb, group string
	status                    bool
	began, ended              time.Time
}

// auditEvent is the part of an event that is needed. Unlike upstream's type it takes times of any precision, as log shippers rewrite them.
type auditEvent struct {
	Items                                    []auditEvent
	Stage                                    auditv1.Stage
	Verb, RequestURI, UserAgent              string
	User                                     authenticationv1.UserInfo
	ImpersonatedUser                         *authenticationv1.UserInfo
	ObjectRef                                *auditv1.ObjectReference
	ResponseStatus                           struct{ Code int }
	RequestReceivedTimestamp, StageTimestamp time.Time
}

// NewAuditLog returns an empty log that keeps the requests from a time on.
func NewAuditLog(since time.Time) *AuditLog {
	return &AuditLog{since: since, requests: map[target][]request{}}
}

// addJSON reports whether text was an event, or an entry of Cloud Logging that has one.
func (l *AuditLog) addJSON(text []byte) bool {
	var line struct {
		auditEvent
		cloudEntry
	}
	if json.Unmarshal(text, &line) != nil {
		return false
	}
	event := line.auditEvent
	switch {
	case line.JSONPayload != nil:
		event = *line.JSONPayload
	case line.ProtoPayload != nil:
		event = line.asEvent()
	case line.TextPayload != "":
		return l.addJSON([]byte(line.TextPayload))
	}
	l.add(event)
	return event.Stage != "" || event.Items != nil
}

func (l *AuditLog) add(event auditEvent) {
	// A webhook receives events in lists.
	for _, item := range event.Items {
		l.add(item)
	}
	if event.StageTimestamp.IsZero() {
		return
	}
	if l.first.IsZero() || event.StageTimestamp.Before(l.first) {
		l.first = event.StageTimestamp
	}
	if event.StageTimestamp.After(l.last) {
		l.last = event.StageTimestamp
	}
	if !event.wrote() || event.StageTimestamp.Before(l.since.Add(-auditSkew)) {
		return
	}
	object := event.ObjectRef
	r := request{
		user: event.User.Username, verb: event.Verb, group: object.APIGroup, status: object.Subresource == "status",
		began: event.RequestReceivedTimestamp, ended: event.StageTimestamp,
	}
	r.client, _, _ = strings.Cut(event.UserAgent, "/")
	if event.ImpersonatedUser != nil {
		r.user = fmt.Sprintf("%s as %s", r.user, event.ImpersonatedUser.Username)
	}
	switch {
	case object.Subresource == "eviction", event.Verb == "deletecollection":
		r.verb = "delete"
	case object.Subresource != "":
		r.verb = "update"
	}
	at := target{object.Resource, object.Namespace, object.Name}
	if object.Resource == stored.Namespaces.Name {
		at.namespace = ""
	}
	l.requests[at] = append(l.requests[at], r)
	l.sorted = false
}

func (e auditEvent) wrote() bool {
	if e.Stage != auditv1.StageResponseComplete || e.ObjectRef == nil || strings.Contains(e.RequestURI, "dryRun=") {
		return false
	}
	succeeded := e.ResponseStatus.Code >= http.StatusOK && e.ResponseStatus.Code < http.StatusMultipleChoices
	stores := !slices.Contains([]string{"token", "exec", "attach", "portforward", "proxy"}, e.ObjectRef.Subresource)
	return succeeded && stores && slices.Contains([]string{"create", "update", "patch", "delete", "deletecollection"}, e.Verb)
}

// find returns the request that can have made a change and is nearest to it in time.
func (l *AuditLog) find(c Change, known Author) (request, bool) {
	if l == nil {
		return request{}, false
	}
	plural, group, _ := strings.Cut(c.Resource.Name, ".")
	distance := func(r request) time.Duration { return max(r.began.Sub(c.time()), c.time().Sub(r.ended), 0) }
	var candidates []request
	for _, name := range []string{c.Name, ""} {
		for _, r := range l.around(target{plural, c.Namespace, name}, c.time()) {
			if (group == "" || group == r.group) && distance(r) <= auditSkew && r.canMake(c, known) {
				candidates = append(candidates, r)
			}
		}
	}
	if len(candidates) == 0 {
		return request{}, false
	}
	return slices.MinFunc(candidates, func(a, b request) int { return cmp.Compare(distance(a), distance(b)) }), true
}

// around returns the requests that can have been running at a time.
func (l *AuditLog) around(at target, instant time.Time) []request {
	if !l.sorted {
		for _, requests := range l.requests {
			slices.SortStableFunc(requests, func(a, b request) int { return a.ended.Compare(b.ended) })
		}
		l.sorted = true
	}
	place := func(end time.Time) int {
		found, _ := slices.BinarySearchFunc(l.requests[at], end, func(r request, end time.Time) int { return r.ended.Compare(end) })
		return found
	}
	return l.requests[at][place(instant.Add(-auditSkew)):place(instant.Add(longestRequest+auditSkew))]
}

func (r request) canMake(c Change, known Author) bool {
	// An audit policy often leaves out what controllers do, and a person's request nearby must not get the blame.
	if known.Manager != "" && (known.status != r.status || stored.IsComponent(known.Manager) != stored.IsComponent(r.client)) {
		return false
	}
	switch c.Verb() {
	case Created:
		return r.verb != "delete" && !r.status
	case Changed:
		return r.verb == "update" || r.verb == "patch"
	case Deleted:
		// The removal of the last finalizer ends a deletion.
		return r.verb == "delete" || c.Before.Terminating() && r.verb != "create"
	default:
		return false
	}
}
