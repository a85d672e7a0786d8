package restore

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored/storedtest"
)

func TestAnUndoLeavesFieldsThatWouldBeInvalidTogether(t *testing.T) {
	const (
		internal = `type: ClusterIP, ports: [{name: a, port: 80}]`
		exposed  = `type: NodePort, ports: [{name: a, port: 80, nodePort: 30080}]`
		balanced = `type: LoadBalancer, ports: [{name: a, port: 80, nodePort: 30080}]`
		twoPorts = `ports: [{name: a, port: 80}, {name: b, port: 81}]`
		twoNodes = `type: NodePort, ports: [{name: a, port: 80, nodePort: 30080}, {name: b, port: 81, nodePort: 30081}]`
		alias    = `type: ExternalName, externalName: example.com, clusterIP: null`
		recreate = `strategy: {type: Recreate}`
		rolling  = `strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1}}`
	)
	for name, story := range map[string]struct{ good, bad, since, fault string }{
		"a new node port":          {internal, exposed, twoNodes, "a node port would not fit"},
		"a new selector":           {internal, exposed, `selector: {app: web}`, ""},
		"a new target port":        {internal, exposed, `ports: [{name: a, port: 80, nodePort: 30080, targetPort: 8080}]`, ""},
		"a port of an older type":  {twoNodes, exposed, internal, "a node port would not fit"},
		"a port for a newer type":  {twoPorts, internal, exposed, "would lack the node port"},
		"a new range":              {exposed, balanced, `loadBalancerSourceRanges: [10.0.0.0/8]`, "settings would not fit"},
		"a range of an older type": {balanced + `, loadBalancerSourceRanges: [10.0.0.0/8]`, `loadBalancerSourceRanges: null`, exposed, "settings would not fit"},
		"a new policy":             {internal, exposed, `externalTrafficPolicy: Local`, "externalTrafficPolicy would not fit"},
		"a policy with no check":   {exposed + `, externalTrafficPolicy: Local`, `externalTrafficPolicy: Cluster`, balanced, "healthCheckNodePort would not fit"},
		"a new family":             {alias, internal + `, clusterIP: 10.0.0.1`, `ipFamilyPolicy: PreferDualStack`, "cluster IP would not fit"},
		"a name that is gone":      {alias, internal + `, clusterIP: 10.0.0.1`, `externalName: null`, "externalName would be missing"},
		"the last port":            {internal, twoPorts, `ports: [{name: b, port: 81}]`, "no port"},
		"a port with no name":      {twoPorts, internal, `ports: [{port: 80}]`, "no name"},
		"a number that is taken":   {twoPorts, internal, `ports: [{name: a, port: 81}]`, "would be the same"},
		"a new surge":              {recreate, rolling, `strategy: {rollingUpdate: {maxSurge: 2}}`, "rollingUpdate would not fit"},
		"new replicas":             {recreate, rolling, `replicas: 2`, ""},
	} {
		t.Run(name, func(t *testing.T) {
			key, good := "services/specs/shop/web", storedtest.New("v1 Service", "web", "1").By("installer", `{spec: {type: ClusterIP, clusterIP: 10.0.0.1}}`)
			if story.good == recreate {
				key, good = "deployments/shop/web", storedtest.New("apps/v1 Deployment", "web", "1")
			}
			good = good.By("installer", "{spec: {"+story.good+"}}")
			bad := good.By("bad", "{spec: {"+story.bad+"}}")
			simulate(t, func(t *testing.T, c cluster) {
				before, until := c.put(key, good), c.put(key, bad)
				c.put(key, bad.By("alice", "{spec: {"+story.since+"}}"))
				request := under(key, before).until(until)
				steps := c.steps(request)
				require.Len(t, steps, 1)
				if story.fault == "" {
					require.Regexp(t, "^revert ", steps[0])
					require.NotContains(t, steps[0], "Left")
					return
				}
				require.Regexp(t, "^skip ", steps[0])
				// Force would take back the later surge too, which makes the strategy valid.
				request.Force = story.good != recreate
				require.Regexp(t, "^skip .*"+story.fault, c.steps(request)[0])
			})
		})
	}
}

func TestAnUndoKeepsAWorkloadValid(t *testing.T) {
	pod := func(fields string) string { return `template: {spec: {` + fields + `}}` }
	main := func(fields string) string { return pod(`containers: [{name: main, ` + fields + `}]`) }
	const (
		volume  = `volumes: [{name: data, emptyDir: {}}]`
		mount   = `volumeMounts: [{name: data, mountPath: /data}]`
		mounted = `containers: [{name: main, ` + mount + `}]`
		plain   = `containers: [{name: main}]`
		pair    = `containers: [{name: main}, {name: side}]`
		both    = `volumes: [{name: data, emptyDir: {}}, {name: other, emptyDir: {}}], `
		claim   = `volumeClaimTemplates: [{metadata: {name: data}}], `
		secret  = `env: [{name: A, valueFrom: {secretKeyRef: {key: a}}}]`
	)
	job := func(fields string) string { return `jobTemplate: {spec: {` + pod(fields) + `}}` }
	for name, story := range map[string]struct{ kind, good, bad, since, fault string }{
		"a new mount":              {"", pod(plain), pod(volume), pod(mounted), "volume data would be missing"},
		"a new mount in a job":     {"batch/v1 CronJob", job(plain), job(volume), job(mounted), "volume data would be missing"},
		"a volume that is gone":    {"", pod(volume + "," + mounted), pod(plain), pod(`volumes: null`), "volume data would be missing"},
		"a mount of a claim":       {"apps/v1 StatefulSet", claim + pod(mounted), pod(plain), `replicas: 2`, ""},
		"a volume beside an image": {"", pod(plain), pod(volume), main(`image: new`), ""},
		"a path that is taken":     {"", pod(both + mounted), pod(plain), main(`volumeMounts: [{name: other, mountPath: /data}]`), "two mounts at /data"},
		"the last container":       {"", pod(plain), pod(pair), pod(`containers: [{name: side}]`), "no container"},
		"a name that is taken":     {"", pod(pair), pod(plain), pod(`initContainers: [{name: side}]`), "two containers"},
		"a third kind of volume":   {"", pod(volume), pod(`volumes: [{name: data, secret: {}}]`), pod(`volumes: [{name: data, configMap: {}}]`), "exactly one source"},
		"a value beside a source":  {"", main(secret), main(`env: [{name: A}]`), main(`env: [{name: A, value: b}]`), "both be set"},
		"a third source": {
			"", main(secret), main(`env: [{name: A, valueFrom: {configMapKeyRef: {key: a}}}]`), main(`env: [{name: A, valueFrom: {fieldRef: {fieldPath: a}}}]`), "exactly one source",
		},
		"a third handler": {
			"", main(`livenessProbe: {exec: {}}`), main(`livenessProbe: {grpc: {port: 1}}`), main(`livenessProbe: {tcpSocket: {port: 1}}`), "exactly one handler",
		},
		"a higher request": {
			"", main(`resources: {limits: {cpu: 500m}}`), main(`resources: {limits: {cpu: "2"}}`), main(`resources: {limits: {cpu: "2"}, requests: {cpu: "1"}}`), "cpu would be above",
		},
		"a request at the old limit": {
			"", main(`resources: {limits: {cpu: "1"}}`), main(`resources: {limits: {cpu: "2"}}`), main(`resources: {limits: {cpu: "2"}, requests: {cpu: "1"}}`), "",
		},
		"new privileges": {
			"", main(`securityContext: {allowPrivilegeEscalation: false}`), main(`securityContext: {}`), main(`securityContext: {privileged: true}`), "privileged would not fit",
		},
		"a rollout that cannot move": {
			"", `strategy: {rollingUpdate: {maxSurge: 0}}`, `strategy: {rollingUpdate: {maxSurge: 1}}`, `strategy: {rollingUpdate: {maxUnavailable: 0%}}`, "both be 0",
		},
		"a long sleep": {
			"", pod(plain), pod(`terminationGracePeriodSeconds: 120`), main(`lifecycle: {preStop: {sleep: {seconds: 60}}}`), "sleep for longer",
		},
		"a short sleep": {"", pod(plain), pod(`terminationGracePeriodSeconds: 120`), main(`lifecycle: {preStop: {sleep: {seconds: 30}}}`), ""},
		"a sidecar's probe": {
			"", pod(`initContainers: [{name: a}]`), pod(`initContainers: [{name: a, restartPolicy: Always}]`),
			pod(`initContainers: [{name: a, restartPolicy: Always, startupProbe: {exec: {}}}]`), "without restartPolicy",
		},
		"a new capability": {
			"", main(`securityContext: {allowPrivilegeEscalation: false}`), main(`securityContext: {}`), main(`securityContext: {capabilities: {add: [CAP_SYS_ADMIN]}}`), "CAP_SYS_ADMIN",
		},
		"a profile's file": {
			"", pod(`securityContext: {seccompProfile: {type: RuntimeDefault}}`), pod(`securityContext: {seccompProfile: {type: Localhost, localhostProfile: a}}`),
			pod(`securityContext: {seccompProfile: {localhostProfile: b}}`), "localhostProfile would not fit",
		},
		"a toleration's value": {
			"", pod(`tolerations: [{key: a, operator: Exists}]`), pod(`tolerations: [{key: a}]`), pod(`tolerations: [{key: a, value: b}]`), "not fit the operator",
		},
		"a toleration's time": {
			"", pod(`tolerations: [{key: a}]`), pod(`tolerations: [{key: a, effect: NoExecute}]`), pod(`tolerations: [{key: a, effect: NoExecute, tolerationSeconds: 1}]`), "not fit the effect",
		},
		"another kind of subpath": {
			"", main(`volumeMounts: [{name: a, subPath: a}]`), main(`volumeMounts: [{name: a}]`), main(`volumeMounts: [{name: a, subPathExpr: b}]`), "both be set",
		},
		"a backend's number": {
			"networking.k8s.io/v1 Ingress", `defaultBackend: {service: {port: {name: a}}}`, `defaultBackend: {service: {port: {name: null, number: 1}}}`,
			`defaultBackend: {service: {port: {number: 2}}}`, "a name or a number",
		},
		"no nameserver":    {"", pod(plain), pod(`dnsConfig: {nameservers: [10.0.0.1]}`), pod(`dnsPolicy: None`), "no nameserver"},
		"shared processes": {"", pod(`hostPID: true`), pod(`hostPID: null`), pod(`shareProcessNamespace: true`), "both be set"},
		"own users":        {"", pod(`hostIPC: true`), pod(`hostIPC: null`), pod(`hostUsers: false`), "host's namespaces"},
		"a mapped port":    {"", pod(`hostNetwork: true`), pod(`hostNetwork: null`), main(`ports: [{containerPort: 1, hostPort: 2}]`), "not fit hostNetwork"},
		"a slow start":     {"", `progressDeadlineSeconds: 600`, `progressDeadlineSeconds: 1200`, `minReadySeconds: 700`, "above minReadySeconds"},
		"a higher minimum": {"autoscaling/v2 HorizontalPodAutoscaler", `maxReplicas: 2`, `maxReplicas: 9`, `minReplicas: 3`, "above maxReplicas"},
		"another budget":   {"policy/v1 PodDisruptionBudget", `minAvailable: 1`, `minAvailable: null`, `maxUnavailable: 1`, "both be set"},
		"a custom volume":  {"example.com/v1 Deployment", `volumes: [{name: a, size: 1, class: b}]`, `volumes: [{name: a, size: 1}]`, `replicas: 2`, ""},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, c cluster) {
				const key = "deployments/shop/web"
				good := storedtest.New(cmp.Or(story.kind, "apps/v1 Deployment"), "web", "1").By("installer", "{spec: {"+story.good+"}}")
				bad := good.By("bad", "{spec: {"+story.bad+"}}")
				before, until := c.put(key, good), c.put(key, bad)
				c.put(key, bad.By("alice", "{spec: {"+story.since+"}}"))
				steps := c.steps(under(key, before).until(until))
				require.Len(t, steps, 1)
				if story.fault == "" {
					require.Regexp(t, "^revert ", steps[0])
					require.NotContains(t, steps[0], "Left")
					return
				}
				require.Regexp(t, "^skip .*"+story.fault, steps[0])
			})
		})
	}
}

func TestAnImageIsUndoneBesideAVolumeThatIsInUse(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "deployments/shop/web"
		good := storedtest.New("apps/v1 Deployment", "web", "1").By("installer", `{spec: {template: {spec: {containers: [{name: main, image: good}]}}}}`)
		bad := good.By("bad", `{spec: {template: {spec: {containers: [{name: main, image: bad}], volumes: [{name: data, emptyDir: {}}]}}}}`)
		before, until := c.put(key, good), c.put(key, bad)
		c.put(key, bad.By("alice", `{spec: {template: {spec: {containers: [{name: main, image: bad, volumeMounts: [{name: data, mountPath: /data}]}]}}}}`))
		c.restore(under(key, before).until(until))
		pod := stored.Field[stored.Map](stored.NewObject([]byte(c.contents()[key])).Fields(), "spec", "template", "spec")
		require.Equal(t, "good", stored.Items(pod, "containers")[0]["image"])
		require.Len(t, stored.Items(pod, "volumes"), 1)
	})
}

func TestTheRestOfAChangeIsUndoneBesideFieldsThatWouldBeInvalid(t *testing.T) {
	simulate(t, func(t *testing.T, c cluster) {
		const key = "services/specs/shop/web"
		good := storedtest.New("v1 Service", "web", "1").By("installer", `{spec: {type: ClusterIP, selector: {app: good}, ports: [{name: a, port: 80}]}}`)
		bad := good.By("bad", `{spec: {type: NodePort, selector: {app: bad}, ports: [{name: a, port: 80, nodePort: 30080}]}}`)
		before, until := c.put(key, good), c.put(key, bad)
		c.put(key, bad.By("alice", `{spec: {ports: [{name: a, port: 80, nodePort: 30080}, {name: b, port: 81, nodePort: 30081}]}}`))
		spec := func() string {
			service := stored.NewObject([]byte(c.contents()[key]))
			return fmt.Sprintf("%s %s %d", service.Text("spec", "selector", "app"), service.Text("spec", "type"), len(stored.Items(service.Fields(), "spec", "ports")))
		}

		later := under(key, until).until(c.write(nil))
		c.restore(under(key, before).until(until))
		require.Equal(t, "good NodePort 2", spec())
		c.restore(later)
		c.restore(under(key, before).until(until))
		require.Equal(t, "good ClusterIP 1", spec())
	})
}
