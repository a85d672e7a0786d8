package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

func TestHistorySaysWhoAndIsFiltered(t *testing.T) {
	o, store := newCluster(t)
	const other = "/registry/configmaps/shop/other"
	first := storedtest.New("v1 ConfigMap", "settings", "1").By("argocd", `{data: {colour: blue}}`)
	put(t, store, other, settings("grey"))
	since := fmt.Sprint(put(t, store, settingsKey, string(first.Value())).Revision - 1)
	changed := put(t, store, settingsKey, string(first.By("kubectl-patch", `{data: {colour: red}}`).Value())).Revision
	deleted := deleteKey(t, store, other).Timestamp().Time().Format(time.RFC3339Nano)
	history := func(flags ...string) string { return o.run(append([]string{"history", "--since", since}, flags...)...) }

	require.NotContains(t, history()+history("-o", "json", "--type", "deleted"), "by")
	require.Regexp(t, `settings  by argocd\n.*settings  by kubectl-patch\n.*other\n$`, history("--who"))
	require.Equal(t, []string{settingsKey, settingsKey}, keysIn(history("--until", fmt.Sprint(changed))))
	require.Equal(t, []string{settingsKey, other}, keysIn(history("--type", "Added, deleted")))
	require.Regexp(t, `^\S+  \d+  MODIFIED .* by kubectl-patch\n$`, history("--manager", "kubectl"))
	o.fails("none of added, modified", "history", "--type", "removed")
	o.fails("give an earlier --since", "history", "--until", "3h")

	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "audit.log"), nil, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "audit-1.log"), fmt.Appendf(nil, `{"stage":"ResponseComplete","verb":"delete","user":{"username":"alice"},"userAgent":"k9s/1",`+
		`"objectRef":{"resource":"configmaps","namespace":"shop","name":"other"},"responseStatus":{"code":200},"requestReceivedTimestamp":%q,"stageTimestamp":%[1]q}`, deleted), 0o600))
	require.Contains(t, history("--type", "deleted", "--audit-log", filepath.Join(dir, "audit*")), other+"  by alice with k9s\n")
	o.fails("put a pattern for --audit-log in quotes", "history", "--audit-log", filepath.Join(dir, "audit.log"), filepath.Join(dir, "audit-1.log"))
	o.fails("cannot read the audit log", "history", "--audit-log", filepath.Join(dir, "absent"))

	require.Len(t, regexp.MustCompile("undo: ").FindAllString(history("--summary"), -1), 2)
	require.Contains(t, history("--summary"), "(configmaps/settings: kubectl-patch has changed it since.)")
	deletion := parse[actionReport](t, history("--summary", "--type", "deleted", "-o", "json"))
	require.Equal(t, "configmaps/other deleted in shop", deletion.Summary)
	operator{t: t}.run(append(strings.Fields(deletion.Undo[0])[1:], "--yes")...)
	require.Equal(t, settings("grey"), o.run("get", other, "-o", "raw"))
}
