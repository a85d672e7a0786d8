package spannerdb_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

func TestEndpointAsPeopleWriteIt(t *testing.T) {
	for typed, want := range map[spannerdb.Connection]string{
		{Endpoint: "spanner.example"}:                                   "spanner.example:443",
		{Endpoint: " HTTPS://spanner.example/\r\n"}:                     "spanner.example:443",
		{Endpoint: "spanner.example:8443"}:                              "spanner.example:8443",
		{Endpoint: "[::1]"}:                                             "[::1]:443",
		{Endpoint: "omni.example", Omni: true}:                          "omni.example:15000",
		{Endpoint: "http://127.0.0.1:80/", Omni: true, PlainText: true}: "127.0.0.1:80",
	} {
		require.NoError(t, typed.Validate())
		require.Equal(t, want, typed.String())
	}
}

func TestMistakesInAConnectionAreNamed(t *testing.T) {
	for typed, message := range map[spannerdb.Connection]string{
		{Endpoint: "host/v1"}:       "write it as HOST",
		{Endpoint: "host:port"}:     "write it as HOST",
		{Endpoint: "host:70000"}:    "write it as HOST",
		{Endpoint: ":443"}:          "write it as HOST",
		{Endpoint: "ftp://host"}:    "write it as HOST",
		{Endpoint: "http://host"}:   "has no TLS",
		{Endpoint: " ", Omni: true}: "needs --spanner-endpoint",

		{Endpoint: "host", PlainText: true}:                           "add --spanner-omni",
		{Endpoint: "host", CAFile: "ca"}:                              "add --spanner-omni",
		{Endpoint: "https://host", Omni: true, PlainText: true}:       "remove --spanner-plain-text",
		{Endpoint: "host", Omni: true, PlainText: true, CAFile: "ca"}: "cannot be used with TLS files",
		{Endpoint: "host", Omni: true, KeyFile: "key"}:                "need each other",
	} {
		require.ErrorContains(t, typed.Validate(), message, "%#v", typed)
	}
}
