//go:build deploy

package deploy

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"
)

const required = "database=projects/p/instances/i/databases/d,image=spannerstore:test,tls.clientCAConfigMap=clients"

// rendered is a chart's documents, by kind, and by kind and name as in Issuer/a.
type rendered map[string][]byte

func render(t *testing.T, values string) rendered {
	objects := rendered{}
	for document := range strings.SplitSeq(run(t, built(t, "stock/helm/bin/helm"), "template", "prod", files+"chart", "--set", required+values), "---\n") {
		var object metav1.PartialObjectMetadata
		require.NoError(t, yaml.Unmarshal([]byte(document), &object))
		objects[object.Kind] = []byte(document)
		objects[object.Kind+"/"+object.Name] = []byte(document)
	}
	return objects
}

// decode refuses unknown fields, as an apiserver does.
func decode[T any](t *testing.T, objects rendered, kind string) (object T) {
	require.Contains(t, objects, kind)
	require.NoError(t, yaml.UnmarshalStrict(objects[kind], &object))
	return object
}

func TestChartWithEveryOption(t *testing.T) {
	run(t, built(t, "stock/helm/bin/helm"), "lint", "--strict", files+"chart", "--set", required)
	objects := render(t, ",memory=3Gi,googleServiceAccount=a@b,tls.issuerRef.name=ca,monitoring.enabled=true,monitoring.labels.release=mine,"+
		"metricsFrom[0].podSelector.matchLabels.app=prometheus,exports.schedule=@daily,exports.volume.persistentVolumeClaim.claimName=exports")

	replica := decode[appsv1.Deployment](t, objects, "Deployment").Spec.Template
	require.Contains(t, replica.Spec.Containers[0].Args, "--memory-budget=3Gi")
	require.Equal(t, "3Gi", replica.Spec.Containers[0].Resources.Limits.Memory().String())
	require.Equal(t, "a@b", decode[corev1.ServiceAccount](t, objects, "ServiceAccount").Annotations["iam.gke.io/gcp-service-account"])

	export := decode[batchv1.CronJob](t, objects, "CronJob").Spec.JobTemplate.Spec.Template
	monitored, _, err := unstructured.NestedStringMap(decode[unstructured.Unstructured](t, objects, "PodMonitor").Object, "spec", "selector", "matchLabels")
	require.NoError(t, err)
	for kind, selector := range map[string]labels.Set{
		"Service":             decode[corev1.Service](t, objects, "Service").Spec.Selector,
		"PodDisruptionBudget": decode[policyv1.PodDisruptionBudget](t, objects, "PodDisruptionBudget").Spec.Selector.MatchLabels,
		"NetworkPolicy":       decode[networkingv1.NetworkPolicy](t, objects, "NetworkPolicy").Spec.PodSelector.MatchLabels,
		"PodMonitor":          monitored,
	} {
		require.True(t, selector.AsSelector().Matches(labels.Set(replica.Labels)), kind)
		require.False(t, selector.AsSelector().Matches(labels.Set(export.Labels)), kind)
	}

	secret, _, err := unstructured.NestedString(decode[unstructured.Unstructured](t, objects, "Certificate").Object, "spec", "secretName")
	require.NoError(t, err)
	require.Equal(t, replica.Spec.Volumes[0].Secret.SecretName, secret)

	rules := decode[unstructured.Unstructured](t, objects, "PrometheusRule")
	require.Equal(t, "mine", rules.GetLabels()["release"])
	shipped, err := yaml.YAMLToJSON([]byte(run(t, "cat", files+"alerts.yaml")))
	require.NoError(t, err)
	groups, _, err := unstructured.NestedSlice(rules.Object, "spec", "groups")
	require.NoError(t, err)
	// The last is that of the exports.
	spec, err := yaml.Marshal(map[string]any{"groups": groups[:len(groups)-1]})
	require.NoError(t, err)
	require.YAMLEq(t, string(shipped), string(spec))
}

// trustedVolume returns the volume that has the replicas' --trusted-ca-file, and that file's name.
func trustedVolume(t *testing.T, objects rendered) (corev1.Volume, string) {
	pod := decode[appsv1.Deployment](t, objects, "Deployment").Spec.Template.Spec
	replica := pod.Containers[0]
	for _, mount := range replica.VolumeMounts {
		for _, argument := range replica.Args {
			if file, found := strings.CutPrefix(argument, "--trusted-ca-file="+mount.MountPath+"/"); found {
				return pod.Volumes[slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })], file
			}
		}
	}
	require.FailNow(t, "no volume has the clients' authority")
	return corev1.Volume{}, ""
}

func specOf(t *testing.T, objects rendered, name string, fields ...string) string {
	value, found, err := unstructured.NestedString(decode[unstructured.Unstructured](t, objects, name).Object, append([]string{"spec"}, fields...)...)
	require.NoError(t, err)
	require.True(t, found, "%s has no %v", name, fields)
	return value
}

func TestChartTrustsOnlyTheClientsOwnAuthority(t *testing.T) {
	for _, values := range []string{"", ",tls.issuerRef.name=shared", ",tls.secretName=written-by-cert-manager", ",tls.createClientCA=true"} {
		volume, file := trustedVolume(t, render(t, values))
		require.Nil(t, volume.Secret, values)
		require.Equal(t, "clients", volume.ConfigMap.Name, values)
		require.Equal(t, []corev1.KeyToPath{{Key: "ca.crt", Path: file}}, volume.ConfigMap.Items, values)
	}

	byHand, _ := trustedVolume(t, render(t, ",tls.clientCAConfigMap="))
	require.Equal(t, "prod-spannerstore-tls", byHand.Secret.SecretName)

	const authority = "prod-spannerstore-client-ca"
	objects := render(t, ",tls.clientCAConfigMap=,tls.createClientCA=true,tls.issuerRef.name=shared")
	volume, file := trustedVolume(t, objects)
	require.Equal(t, []corev1.KeyToPath{{Key: "tls.crt", Path: file}}, volume.Secret.Items, "and not the key")
	require.Equal(t, volume.Secret.SecretName, specOf(t, objects, "Certificate/"+authority, "secretName"))
	require.Equal(t, volume.Secret.SecretName, specOf(t, objects, "Issuer/"+authority, "ca", "secretName"))
	require.Equal(t, "Never", specOf(t, objects, "Certificate/"+authority, "privateKey", "rotationPolicy"))
	signer := decode[unstructured.Unstructured](t, objects, "Issuer/"+specOf(t, objects, "Certificate/"+authority, "issuerRef", "name"))
	require.Contains(t, signer.Object["spec"], "selfSigned")
}

func TestChartShowsMetricsOnlyBehindAPolicy(t *testing.T) {
	argumentsOf := func(objects rendered) []string {
		return decode[appsv1.Deployment](t, objects, "Deployment").Spec.Template.Spec.Containers[0].Args
	}
	require.NotContains(t, strings.Join(argumentsOf(render(t, "")), " "), "insecure")
	objects := render(t, ",metricsFrom[0].podSelector.matchLabels.app=prometheus")
	require.Contains(t, argumentsOf(objects), "--insecure-metrics")
	require.Contains(t, objects, "NetworkPolicy")
}

func TestChartRefusesCarelessValues(t *testing.T) {
	for values, cause := range map[string]string{
		"database=cluster":                "database",
		"image=":                          "image",
		"replica=2":                       "replica",
		"replicas=30":                     "replicas",
		"memory=2G":                       "memory",
		"memory=128Mi":                    "memory",
		"extraArgs={--memory-budget=8Gi}": "set memory",
		"monitoring.enabled=true":         "needs metricsFrom",
		"tls.clientCAConfigMap=,tls.secretName=any":     "an authority of their own",
		"tls.clientCAConfigMap=,tls.issuerRef.name=ca":  "an authority of their own",
		"exports.schedule=@daily":                       "needs exports.volume",
		"tls.issuerRef.name=ca,tls.revocationList=true": "cert-manager writes no such list",
	} {
		output, err := exec.CommandContext(t.Context(), built(t, "stock/helm/bin/helm"), "template", files+"chart", "--set", required+","+values).CombinedOutput()
		require.Error(t, err, values)
		require.Contains(t, string(output), cause, values)
	}
}
