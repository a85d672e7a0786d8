package incident

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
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
	damaged = log.Read(strings.NewReader(file)).Damaged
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
		"CRLF and empty lines":             {"\r\n" + strings.ReplaceAll(line, "\n", "\r\n\r\n"), 0},
		"a byte order mark":                {"\ufeff" + line, 0},
		"UTF-16":                           {wide, 0},
		"gzip":                             {packed.String(), 0},
		"gzip, cut off":                    {packed.String()[:packed.Len()-4], 1},
		"cut at both ends":                 {line[40:] + line + line[:40], 2},
		"a hole at its start":              {strings.Repeat("\x00", 1<<20) + line, 0},
		"a hole within a line":             {line[:40] + strings.Repeat("\x00", 5000) + line + "\x00", 1},
		"an endless line":                  {strings.Repeat("x", mostEventBytes+1) + "\n" + line, 1},
		"a line that is cut before a list": {`[{"a":1}],"b":2}` + "\n" + line, 2},
		"a shipper's own fields":           {event("alice", "delete", settingsRef, 0, `,"timestamp":17.5,"labels":["a"]`), 0},
		"an array":                         {"[\n" + line + "," + line + "]\n", 0},
		"two arrays, one empty":            {"[]\n[" + line + "]", 0},
		"an array, cut off":                {"[" + line + "," + line[:40], 1},
		"a logging agent's array":          {`[{"insertId":"a","jsonPayload":` + line + `}]`, 0},
		"a logging agent's text":           {fmt.Sprintf(`[{"textPayload":%q}]`, line), 0},
		"GKE's array":                      {"[\n  " + fromGKE("mallory", settingsPath, 7) + ",\n  " + fromGKE("alice", settingsPath, 0) + "\n]\n", 0},
		"GKE's entries in a bucket":        {strings.ReplaceAll(fromGKE("alice", settingsPath, 0), "\n", "") + "\n", 0},
		"a webhook's list":                 {`{"kind":"EventList","items":[` + strings.TrimSpace(line) + `]}`, 0},
		"a large object":                   {event("alice", "delete", settingsRef, 0, `,"responseObject":{"a":"`+strings.Repeat("x", 1<<20)+`"}`), 0},
	} {
		author, damaged := deleter(t, "configmaps/shop/settings", sample.file)
		require.Equal(t, "alice", author.User, name)
		require.Equal(t, sample.damaged, damaged, name)
	}
	author, _ := deleter(t, "namespaces/shop", "["+fromGKE("alice", "core/v1/namespaces/shop", 0)+"]")
	require.Equal(t, "alice with kubectl", author.String())
}

const settingsPath = "core/v1/namespaces/shop/configmaps/settings"

// fromGKE is a deletion at noon, as `gcloud logging read --format json` prints it.
func fromGKE(user, path string, code int) string {
	return fmt.Sprintf(`{
    "protoPayload": {
      "authenticationInfo": {"principalEmail": %q}, "methodName": "io.k8s.core.v1.things.delete", "resourceName": %q, "serviceName": "k8s.io",
      "requestMetadata": {"callerSuppliedUserAgent": "kubectl/v1.37.2 (linux/amd64)"}, "status": {"code": %d}
    },
    "timestamp": "2026-03-01T12:00:00.004321Z"
  }`, user, path, code)
}

func TestAUselessFileGetsAWarningAndTheOthersAreRead(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"good": event("alice", "delete", settingsRef, 0, ""), "empty": "", "zeros": "\x00\x00", "bad.gz": "\x1f\x8b",
		"legacy": `2026-03-01T12:00:00Z AUDIT: id="1" stage="ResponseComplete"`,
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	require.NoError(t, os.Mkdir(filepath.Join(dir, "old"), 0o700))
	log, notes := NewAuditLog(noon), &strings.Builder{}
	require.NoError(t, log.ReadFiles(t.Context(), []string{filepath.Join(dir, "*")}, notes))
	require.Equal(t, 5, strings.Count(notes.String(), "Warning: "), notes)
	require.Contains(t, notes.String(), "--audit-log-format=json")
	require.Len(t, log.requests, 1)
}

func TestReadingEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, NewAuditLog(noon).ReadFiles(ctx, []string{"/dev/zero"}, io.Discard), context.Canceled)
}

func BenchmarkAGigabyteOfZeros(b *testing.B) {
	zeros, err := os.Open("/dev/zero")
	require.NoError(b, err)
	defer zeros.Close()
	b.SetBytes(1 << 30)
	for b.Loop() {
		require.Zero(b, NewAuditLog(noon).Read(io.LimitReader(zeros, 1<<30)))
	}
}
