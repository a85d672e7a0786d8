package cli

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/internal/kv"
	"github.com/spannerstore/spannerstore/internal/maintain"
	"github.com/spannerstore/spannerstore/internal/schema"
	"github.com/spannerstore/spannerstore/internal/table"
	"github.com/spannerstore/spannerstore/internal/testkit/enginetest"
	"github.com/spannerstore/spannerstore/spannertest"
)

func TestMain(m *testing.M) {
	if os.Getenv(asCommandVariable) != "" {
		os.Exit(Main())
	}
	os.Exit(spannertest.Run(m))
}

// operator runs commands on one database.
type operator struct {
	t        *testing.T
	database string
	// input is what the next command reads.
	input string
	// beforeInput, unless it is nil, is what happens before the user says yes.
	beforeInput slowAnswer
}

func (o operator) try(args ...string) (stdout, stderr string, err error) {
	var out, errOut bytes.Buffer
	cmd := New()
	cmd.SetArgs(append([]string{args[0], "--database=" + o.database}, args[1:]...))
	cmd.SetIn(strings.NewReader(o.input))
	if o.beforeInput != nil {
		cmd.SetIn(o.beforeInput)
	}
	cmd.SetOut(&out)
	cmd.SetErr(&errOut)
	err = cmd.ExecuteContext(o.t.Context())
	return out.String(), errOut.String(), err
}

func (o operator) run(args ...string) string {
	o.t.Helper()
	stdout, _, err := o.try(args...)
	require.NoError(o.t, err, args)
	return stdout
}

func (o operator) fails(message string, args ...string) (stdout string) {
	o.t.Helper()
	stdout, _, err := o.try(args...)
	require.ErrorContains(o.t, err, message, args)
	return stdout
}

func parse[Report any](t *testing.T, text string) (report Report) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &report), text)
	return report
}

// store connects as an apiserver would, apart from the commands.
func (o operator) store() *kv.Store {
	o.t.Helper()
	return enginetest.Connect(o.t, o.database).Store
}

func put(t *testing.T, store *kv.Store, key, value string) table.Result {
	t.Helper()
	result, err := store.Write(t.Context(), table.Write{Key: key, Expect: table.AnyRevision, Value: []byte(value)})
	require.NoError(t, err)
	return result
}

const (
	widgetJSON = `{"apiVersion":"example.com/v1","kind":"Widget","metadata":{"name":"one"},"size":9007199254740993}`
	ciphertext = "k8s:enc:aescbc:v1:key1:\x00\xff"
)

func podProtobuf(t *testing.T, name string) string {
	t.Helper()
	value, err := runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PodSpec{NodeName: "worker"},
	})
	require.NoError(t, err)
	return string(value)
}

// newCluster returns an operator of a small cluster that has a neighbour.
func newCluster(t *testing.T) (operator, *kv.Store) {
	t.Helper()
	o := operator{t: t, database: spannertest.NewDatabase(t)}
	store := o.store()
	require.NoError(t, maintain.PrepareToWrite(t.Context(), store))
	writes := []table.Write{{Key: "/registry/events/default/started", Value: []byte("{}"), TTL: time.Hour}}
	for key, value := range map[string]string{
		"/registry/pods/default/web":                podProtobuf(t, "web"),
		"/registry/pods/jobs/batch":                 podProtobuf(t, "batch"),
		"/registry/pods/jobs-old/batch":             podProtobuf(t, "batch"),
		"/registry/minions/worker":                  `{"apiVersion":"v1","kind":"Node"}`,
		"/registry/secrets/default/token":           ciphertext,
		"/registry/example.com/widgets/default/one": widgetJSON,
		"/registry/health":                          `{"health":"true"}`,
		"/registry2/pods/default/neighbour":         podProtobuf(t, "neighbour"),

		"/registry/apiextensions.k8s.io/customresourcedefinitions/gadgets.example.com": "{}",
	} {
		writes = append(writes, table.Write{Key: key, Value: []byte(value)})
	}
	_, err := store.WriteAll(t.Context(), writes)
	require.NoError(t, err)
	return o, store
}

func TestInit(t *testing.T) {
	o := operator{t: t, database: spannertest.DatabaseName(t)}
	o.fails("spannerstore init --database "+o.database, "ls")
	require.Equal(t, schema.Statements(), parse[ddlReport](t, o.run("init", "--print", "-o", "json")).Statements)
	require.Contains(t, o.run("init", "--print"), "CREATE CHANGE STREAM")
	o.fails("does not exist", "status")

	require.Contains(t, o.run("init"), "is ready")
	pasted := operator{t: t, database: " //spanner.googleapis.com/" + o.database + "/\n"}
	require.Equal(t, initReport{o.database, schema.Version}, parse[initReport](t, pasted.run("init", "-o", "json")))
	require.Contains(t, o.run("status"), "No problems found.")

	t.Setenv(databaseVariable, "")
	operator{t: t}.fails("name the database with --database", "status")
	t.Setenv(databaseVariable, o.database)
	require.Contains(t, operator{t: t}.run("status"), o.database)
}

func TestMistakesInTheCommandLineAreNamed(t *testing.T) {
	o := operator{t: t, database: "cluster"}
	for message, args := range map[string][]string{
		"write it as projects/":         {"status"},
		"Did you mean this?\n\timport":  {"imprt"},
		"usage: spannerstore export":    {"export"},
		"choose one of text, json":      {"ls", "-o", "wide"},
		"exactly one of FILE":           {"import", "a.db", "--from-etcd", "http://127.0.0.1:1"},
		"missing [key]":                 {"import", "a.db", "--cert", "client.crt"},
		"give one prefix":               {"export", "a.db", "--prefix="},
		"a time with its zone":          {"export", "a.db", "--at", "2026-03-01 09:30:00 CST"},
		"see `spannerstore get --help`": {"get", "--all"},
	} {
		o.fails(message, args...)
	}
}

func TestEveryCommandHasExamplesAndJSON(t *testing.T) {
	for commands := New().Commands(); len(commands) > 0; commands = commands[1:] {
		cmd := commands[0]
		require.Contains(t, cmd.Example, cmd.CommandPath())
		if cmd.HasSubCommands() {
			commands = append(commands, cmd.Commands()...)
			continue
		}
		require.Equal(t, cmd.Flags().Lookup("prefix") != nil, cmd.Flags().Lookup(tenantFlag) != nil, cmd.Name())
		// serve logs, and has no result to print.
		require.Equal(t, cmd.Name() == "serve", cmd.Flags().Set("output", "json") != nil, cmd.Name())
	}
}

func TestPrefixIsCleanedAsTheAPIServerDoes(t *testing.T) {
	for _, typed := range []string{"a/b", " /a/b/ ", "//a//b"} {
		var prefix keyPrefix
		require.NoError(t, prefix.Set(typed))
		require.Equal(t, keyPrefix("/a/b/"), prefix)
	}
	prefix := defaultCluster
	require.NoError(t, prefix.Set("/"))
	require.Equal(t, allClusters, prefix)
}
