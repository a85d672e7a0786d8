package rules

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

func TestEncryptedValuesAreJudgedByTheirKeysName(t *testing.T) {
	v := cases{
		"outside secrets/other/bystander":      {Live: sealed("new", "a")},
		"secrets/shop/current":                 {Past: sealed("new", "a")},
		"secrets/shop/retired":                 {Past: sealed("old", "a")},
		"secrets/shop/rewritten":               {Past: sealed("old", "a"), Live: sealed("new", "b")},
		"secrets/shop/plain":                   deleted(object("v1 Secret", "plain", "a")),
		"configmaps/shop/last":                 {Past: sealed("new", "a")},
		"outside leases/kube-system/apiserver": {},
		"cronjobs/shop/daily":                  {Past: sealed("new", "a"), Live: sealed("new", "b")},
	}.judge(Options{})
	v.requireWritten(t, "secrets/shop/current", Revive)
	v.requireSkipped(t, "secrets/shop/retired", "under the key aesgcm:v1:old, and no live object")
	v.requireSkipped(t, "secrets/shop/rewritten", "cannot be compared")
	v.requireSkipped(t, "secrets/shop/plain", "It was unencrypted, and no live object")
	v.requireSkipped(t, "configmaps/shop/last", "no live object")
	v.requireSkipped(t, "cronjobs/shop/daily", "what the cluster has done to it cannot be kept")
	cases{"configmaps/shop/last": {Past: sealed("new", "a")}}.judge(Options{}).requireWritten(t, "configmaps/shop/last", Revive)
}

func TestAConfigurationMustAgreeWithTheLiveObjects(t *testing.T) {
	opened := func(key string) *stored.Object {
		return &stored.Object{Value: object("v1 Secret", "login", "a").Value(), Key: "aesgcm:v1:" + key}
	}
	with := func(bystander *stored.Object) verdicts {
		return cases{
			"outside secrets/other/bystander": {Live: bystander},
			"secrets/shop/login":              {Past: opened("old")},
			"secrets/shop/lost":               {Past: sealed("ancient", "a")},
		}.judge(Options{Decrypts: true})
	}
	with(opened("new")).requireWritten(t, "secrets/shop/login", Revive)
	with(nil).requireWritten(t, "secrets/shop/login", Revive)
	with(opened("new")).requireSkipped(t, "secrets/shop/lost", "Add the key aesgcm:v1:ancient")
	with(opened("newest")).requireSkipped(t, "secrets/shop/login", "would write it under the key aesgcm:v1:new")
	with(sealed("new", "another secret")).requireSkipped(t, "secrets/shop/login", "Give the file that the apiservers use")
	require.Empty(t, cases{"secrets/shop/login": {Past: opened("old"), Live: opened("new")}}.judge(Options{Decrypts: true}))
}

const definitionKey = "apiextensions.k8s.io/customresourcedefinitions/widgets.example.com"

// defined stores objects in the last of its versions.
func defined(strategy, versions, storedVersions string) storedtest.Object {
	var entries []string
	for version := range strings.FieldsSeq(versions) {
		entries = append(entries, fmt.Sprintf("{name: %s, storage: %t}", version, strings.HasSuffix(versions, version)))
	}
	return object("apiextensions.k8s.io/v1 CustomResourceDefinition", "widgets.example.com", "d").Set(fmt.Sprintf(
		`{spec: {group: example.com, conversion: {strategy: %s}, versions: [%s]}, status: {storedVersions: [%s]}}`, strategy, strings.Join(entries, ", "), storedVersions))
}

func TestADroppedVersionIsNeverWritten(t *testing.T) {
	old := object("example.com/v1 Widget", "one", "a").Set(`{metadata: {generation: 1}, spec: {size: small}}`)
	migrated := old.Set(`{apiVersion: example.com/v2}`)
	with := func(strategy string) verdicts {
		return cases{
			definitionKey:                       changed(defined(strategy, "v1", "v1"), defined(strategy, "v2", "v2")),
			"example.com/widgets/shop/gone":     deleted(old),
			"example.com/widgets/shop/migrated": changed(old, migrated),
			"example.com/widgets/shop/labelled": changed(old, migrated.Set(`{metadata: {labels: {a: b}}}`)),
			"example.com/widgets/shop/edited":   changed(old, migrated.Set(`{metadata: {generation: 2}, spec: {size: large}}`)),
		}.judge(Options{})
	}
	for _, v := range []verdicts{with("None"), with("Webhook")} {
		v.requireSkipped(t, definitionKey, "did not have example.com/v2")
		require.NotContains(t, v, "example.com/widgets/shop/migrated")
		require.JSONEq(t, string(migrated.Value()), string(v.requireWritten(t, "example.com/widgets/shop/labelled", Revert).Value))
	}
	require.JSONEq(t, string(migrated.Value()), string(with("None").requireWritten(t, "example.com/widgets/shop/gone", Revive).Value))
	require.JSONEq(t, string(migrated.Set(`{metadata: {generation: 3}}`).Value()), string(with("None").requireWritten(t, "example.com/widgets/shop/edited", Revert).Value))
	with("Webhook").requireSkipped(t, "example.com/widgets/shop/gone", "stored as example.com/v1")
	with("Webhook").requireSkipped(t, "example.com/widgets/shop/edited", "only an apiserver can convert it")
}

func TestADefinitionGoesBackOnlyAsFarAsItsObjectsAllow(t *testing.T) {
	past := defined("None", "v2 v1", "v1")
	cases{definitionKey: changed(past, defined("None", "v1 v2", "v1, v2"))}.judge(Options{}).requireWritten(t, definitionKey, Revert)
	cases{definitionKey: changed(past, defined("None", "v2", "v2"))}.judge(Options{}).requireSkipped(t, definitionKey, "migrated since")

	widget := object("example.com/v1 Widget", "one", "a")
	v := cases{
		definitionKey:                  deletedAs(defined("Webhook", "v1", "v1"), defined("Webhook", "v2", "v2")),
		"example.com/widgets/shop/one": deletedAs(widget, widget.Set(`{apiVersion: example.com/v2}`)),
	}.judge(Options{})
	require.Equal(t, defined("Webhook", "v1", "v1").Value(), v.requireWritten(t, definitionKey, Revive).Value)
	require.Equal(t, widget.Value(), v.requireWritten(t, "example.com/widgets/shop/one", Revive).Value)
}

func TestBuiltInObjectsMustBeReadableToo(t *testing.T) {
	v := cases{
		"flowschemas/old":         deleted(object("flowcontrol.apiserver.k8s.io/v1beta3 FlowSchema", "old", "a")),
		"flowschemas/live":        unchanged(object("flowcontrol.apiserver.k8s.io/v1 FlowSchema", "live", "b")),
		"configmaps/shop/corrupt": {Past: stored.NewObject([]byte("k8s\x00\xff"))},
		"bootstrap/of-a-client":   {Past: stored.NewObject([]byte("any bytes"))},
		"configmaps/shop/sql":     {Past: stored.NewObject(nil), Unknown: true, Forced: true},
	}.judge(Options{})
	v.requireSkipped(t, "flowschemas/old", "no longer stored")
	v.requireSkipped(t, "configmaps/shop/corrupt", "not an object")
	v.requireSkipped(t, "configmaps/shop/sql", "with SQL")
	v.requireWritten(t, "bootstrap/of-a-client", Revive)
}
