package incident

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	authenticationv1 "k8s.io/api/authentication/v1"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// auditSkew allows for the difference between an apiserver's clock and Spanner's.
const auditSkew = 2 * time.Second

// AuditLog is the successful writes in apiservers' audit logs.
type AuditLog struct {
	// first and last are the times of the events that were read, writes or not.
	first, last time.Time
	since       time.Time
	requests    map[target][]request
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

// ReadFiles adds the files that match some patterns. It writes to notes which lines it left out
// and what period the rest cover, since a missing user looks the same whatever the cause.
func (l *AuditLog) ReadFiles(patterns []string, notes io.Writer) error {
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern) // What is no pattern, or matches nothing, is taken for a name.
		if len(paths) == 0 {
			paths = []string{pattern}
		}
		for _, path := range paths {
			damaged, err := l.readFile(path)
			if err != nil {
				return fmt.Errorf("cannot read the audit log %s: %w", stored.Printable(path), err)
			}
			if damaged > 0 {
				fmt.Fprintf(notes, "Left out of %s: %s, cut off or not an audit event.\n", stored.Printable(path), english.Plural(damaged, "line", ""))
			}
		}
	}
	if l.last.Before(l.since) {
		fmt.Fprintln(notes, "The audit log has no event in this period. Give the files of every apiserver, rotated ones too.")
	} else {
		fmt.Fprintf(notes, "The audit log covers %s to %s.\n", l.first.UTC().Format(time.RFC3339), l.last.UTC().Format(time.RFC3339))
	}
	return nil
}

func (l *AuditLog) readFile(path string) (damaged int, err error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return l.Read(file)
}

// Read adds a file with one JSON event a line, which may be gzipped. It counts the
// lines that are something else, such as the last of a file that was cut off.
func (l *AuditLog) Read(file io.Reader) (damaged int, err error) {
	buffered := bufio.NewReader(file)
	file = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" { // The error comes again below.
		if file, err = gzip.NewReader(buffered); err != nil {
			return 0, err
		}
	}
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, math.MaxInt)
	whole := 0
	for lines.Scan() {
		var event auditEvent
		switch {
		case len(bytes.TrimSpace(lines.Bytes())) == 0:
		case json.Unmarshal(lines.Bytes(), &event) != nil, event.Stage == "" && event.Items == nil:
			damaged++
		default:
			whole++
			l.add(event)
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, io.ErrUnexpectedEOF):
		damaged = max(damaged, 1)
	case err != nil:
		return damaged, err
	}
	if whole == 0 && damaged > 0 {
		return damaged, errors.New("no line of it is an audit event; give a file that kube-apiserver wrote with --audit-log-format=json")
	}
	return damaged, nil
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
		for _, r := range l.requests[target{plural, c.Namespace, name}] {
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
