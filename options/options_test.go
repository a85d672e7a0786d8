package options_test

import (
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/spannerstore/spannerstore/options"
)

func parse(args ...string) (*options.Options, *genericoptions.EtcdOptions, error) {
	codec := runtime.NewCodec(scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion), scheme.Codecs.UniversalDeserializer())
	etcd := genericoptions.NewEtcdOptions(storagebackend.NewDefaultConfig("/registry", codec))
	spanner := options.New(etcd)
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	etcd.AddFlags(flags)
	spanner.AddFlags(flags)
	return spanner, etcd, flags.Parse(args)
}

func onSpanner(database string, more ...string) []string {
	return append([]string{"--storage-backend=spanner", "--spanner-database=" + database}, more...)
}

func TestValidate(t *testing.T) {
	const database = "projects/p/instances/i/databases/d"
	for name, test := range map[string]struct {
		args []string
		want string // part of the error, or empty for none
	}{
		"etcd":                      {[]string{"--etcd-servers=http://127.0.0.1:2379"}, ""},
		"spanner":                   {onSpanner(database), ""},
		"capitalised backend":       {onSpanner(database, "--storage-backend=Spanner "), ""},
		"mistyped backend":          {onSpanner(database, "--storage-backend=spaner"), `--storage-backend is "spaner": use etcd3 or spanner`},
		"no database":               {[]string{"--storage-backend=spanner"}, "needs --spanner-database="},
		"database without backend":  {[]string{"--spanner-database=" + database}, "--spanner-database needs --storage-backend=spanner"},
		"schema without backend":    {[]string{"--spanner-create-schema"}, "--spanner-create-schema needs --storage-backend=spanner"},
		"endpoint without backend":  {[]string{"--spanner-endpoint=127.0.0.1:1"}, "--spanner-endpoint needs --storage-backend=spanner"},
		"Omni":                      {onSpanner(database, "--spanner-omni", "--spanner-endpoint=127.0.0.1:1", "--spanner-plain-text"), ""},
		"Omni without an endpoint":  {onSpanner(database, "--spanner-omni"), "needs --spanner-endpoint"},
		"etcd servers":              {onSpanner(database, "--etcd-servers=http://127.0.0.1:2379"), "--etcd-servers cannot be used"},
		"CA":                        {onSpanner(database, "--etcd-cafile=ca"), "--etcd-cafile has no effect"},
		"certificate":               {onSpanner(database, "--etcd-certfile=crt"), "--etcd-certfile has no effect"},
		"key":                       {onSpanner(database, "--etcd-keyfile=key"), "--etcd-keyfile has no effect"},
		"lease reuse":               {onSpanner(database, "--lease-reuse-duration-seconds=5"), "--lease-reuse-duration-seconds has no effect"},
		"etcd flags with an etcd":   {onSpanner(database, "--etcd-cafile=ca", "--lease-reuse-duration-seconds=5", "--etcd-servers-overrides=/events#https://127.0.0.1:2379"), ""},
		"unknown poller":            {onSpanner(database, "--spanner-poller=fast"), "use auto, follow or window"},
		"negative compaction":       {onSpanner(database, "--etcd-compaction-interval=-1s"), "--etcd-compaction-interval must not be negative"},
		"negative progress":         {onSpanner(database, "--spanner-progress-interval=-1s"), "--spanner-progress-interval must not be negative"},
		"override without a group":  {onSpanner(database, "--spanner-database-overrides=events#"+database), "--spanner-database-overrides entry \"events#"},
		"override to two databases": {onSpanner(database, "--spanner-database-overrides=/events#a;b"), "is malformed"},
		"override without servers":  {onSpanner(database, "--etcd-servers-overrides=/events#"), `--etcd-servers-overrides entry "/events#" is malformed`},
		"spaces after commas":       {onSpanner(database, "--spanner-database-overrides=/events#"+database+", /pods#"+database), ""},
		"both groups of events, apart": {
			onSpanner(database, "--spanner-database-overrides=/events#"+database, "--etcd-servers-overrides=events.k8s.io/events#http://127.0.0.1:2379"),
			"send one resource to two places",
		},
	} {
		t.Run(name, func(t *testing.T) {
			spanner, _, err := parse(test.args...)
			require.NoError(t, err)
			if test.want == "" {
				require.NoError(t, spanner.Validate())
			} else {
				require.ErrorContains(t, spanner.Validate(), test.want)
			}
		})
	}
}

func TestHistorySize(t *testing.T) {
	for text, want := range map[string]int64{"256MB": 256e6, "256Mi": 256 << 20, "1G": 1e9, "1048576": 1 << 20} {
		spanner, _, err := parse("--spanner-watch-history-size= " + text)
		require.NoError(t, err)
		require.Equal(t, want, spanner.Config.HistoryBytes)
	}
	for _, text := range []string{"256m", "1,5Gi", "8", "-1Mi", ""} {
		_, _, err := parse("--spanner-watch-history-size=" + text)
		require.ErrorContains(t, err, "such as 256Mi", text)
	}
}
