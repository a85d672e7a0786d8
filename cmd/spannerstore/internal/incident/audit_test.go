package incident

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

var noon = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

const settingsRef = `"resource":"configmaps","namespace":"shop","name":"settings"`

// event lasts 20 ms. Later fields in more override the earlier.
func event(user, verb, objectRef string, after time.Duration, more string) string {
	began := noon.Add(after - 10*time.Millisecond)
	return fmt.Sprintf(`{"kind":"Event","stage":"ResponseComplete","verb":%q,"user":{"username":%q},"userAgent":"kubectl/v1.37.2 (linux/amd64)","objectRef":{%s},`+
		`"responseStatus":{"code":200},"requestReceivedTimestamp":%q,"stageTimestamp":%q%s}`+"\n",
		verb, user, objectRef, began.Format(time.RFC3339Nano), began.Add(20*time.Millisecond).Format(time.RFC3339Nano), more)
}

// deleter returns who deleted an object at noon.
func deleter(t *testing.T, key, file string) (author Author, damaged int) {
	t.Helper()
	log := NewAuditLog(noon.Add(-time.Hour))
	damaged, err := log.Read(strings.NewReader(file))
	require.NoError(t, err)
	return AuthorOf(Change{Location: stored.Locate(key), Revision: revision.FromTime(noon).Last(), Before: object("v1 ConfigMap", "settings", "1").Stored()}, log), damaged
}

func TestTheUserIsWhoseRequestCanHaveMadeTheChange(t *testing.T) {
	others := event("reader", "get", settingsRef, 0, "") + event("editor", "patch", settingsRef, 0, "") +
		event("denied", "delete", settingsRef, 0, `,"responseStatus":{"code":403}`) + event("careful", "delete", settingsRef, 0, `,"requestURI":"/x?dryRun=All"`) +
		event("early", "delete", settingsRef, 0, `,"stage":"RequestReceived"`) + event("yesterday", "delete", settingsRef, -time.Minute, "") +
		event("neighbour", "delete", `"resource":"configmaps","namespace":"shop","name":"other"`, 0, "")
	for want, request := range map[string]string{
		"":                          "",
		"alice with kubectl":        event("later", "delete", settingsRef, time.Second, "") + event("alice", "delete", settingsRef, 0, ""),
		"skewed with kubectl":       event("skewed", "delete", settingsRef, time.Second, ""),
		"all with kubectl":          event("all", "deletecollection", `"resource":"configmaps","namespace":"shop"`, 0, ""),
		"alice as bob with kubectl": event("alice", "delete", settingsRef, 0, `,"impersonatedUser":{"username":"bob"}`),
	} {
		author, _ := deleter(t, "configmaps/shop/settings", others+request)
		require.Equal(t, want, author.String())
	}
	author, _ := deleter(t, "namespaces/shop", event("alice", "delete", `"resource":"namespaces","namespace":"shop","name":"shop"`, 0, ""))
	require.Equal(t, "alice", author.User)
}

func TestAuditLogsAsPeopleHaveThem(t *testing.T) {
	line := event("alice", "delete", settingsRef, 0, "")
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, err := writer.Write([]byte(line + line))
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(line)
	require.NoError(t, err)
	for name, sample := range map[string]struct {
		file    string
		damaged int
	}{
		"CRLF and empty lines": {"\r\n" + strings.ReplaceAll(line, "\n", "\r\n\r\n"), 0},
		"a byte order mark":    {"\ufeff" + line, 0},
		"UTF-16":               {wide, 0},
		"gzip":                 {packed.String(), 0},
		"gzip, cut off":        {packed.String()[:packed.Len()-4], 1},
		"cut at both ends":     {line[40:] + line + line[:40], 2},
		"a webhook's list":     {`{"kind":"EventList","items":[` + strings.TrimSpace(line) + `]}`, 0},
		"a large object":       {event("alice", "delete", settingsRef, 0, `,"responseObject":{"a":"`+strings.Repeat("x", 1<<20)+`"}`), 0},
	} {
		author, damaged := deleter(t, "configmaps/shop/settings", sample.file)
		require.Equal(t, "alice", author.User, name)
		require.Equal(t, sample.damaged, damaged, name)
	}
	_, err = NewAuditLog(noon).Read(strings.NewReader(`2026-03-01T12:00:00Z AUDIT: id="1" stage="ResponseComplete"`))
	require.ErrorContains(t, err, "--audit-log-format=json")
}
