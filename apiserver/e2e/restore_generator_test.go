//go:build restore

package e2e

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var (
	firstIncident = flag.Uint64("first-seed", 1, "the seed of the first generated incident")
	incidents     = flag.Uint64("seeds", 12, "how many incidents to generate")
)

// TestRestoreOfRandomIncidents lets people and controllers loose on a namespace, restores a random scope, and looks for harm.
func TestRestoreOfRandomIncidents(t *testing.T) {
	const sitesInACluster = 6
	last := *firstIncident + *incidents - 1
	for first := *firstIncident; first <= last; first += sitesInACluster {
		t.Run(fmt.Sprint("from=", first), func(t *testing.T) {
			c := startIncident(t)
			for seed := first; seed <= min(last, first+sitesInACluster-1); seed++ {
				t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { c.runIncident(t, seed) })
			}
			c.restart(t)
			c.requireEverythingLists(t)
		})
	}
}

func (c *incident) runIncident(t *testing.T, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	s := c.openSite(t, fmt.Sprint("site", seed))
	if random.IntN(2) == 0 {
		t.Log("the CronJob has its run")
		s.scheduleCronJob(t)
	}
	then := s.observe(t)
	names := slices.Sorted(maps.Keys(mishaps))
	for _, i := range random.Perm(len(names))[:4+random.IntN(5)] {
		t.Log(names[i])
		mishaps[names[i]](t, s)
	}
	if random.IntN(4) == 0 {
		t.Log("rotate the key")
		s.rotateKey(t)
	}
	if random.IntN(4) == 0 {
		t.Log("delete the namespace")
		s.remove(t, namespaces, "", s.name)
		s.awaitReclaimed(t)
	}
	s.remove(t, configMaps, s.name, "unrelated")

	scope := s.randomScope(random)
	args := slices.Concat([]string{"--at", s.at}, scope.args)
	if random.IntN(3) == 0 {
		args = append(args, "--prune")
	}
	if random.IntN(2) == 0 && s.takesKeys(t) {
		args = append(args, s.everyKey(t))
	}
	before := s.observe(t)
	report := s.restoreHarmlessly(t, args...)
	s.requireBackOrNamed(t, then, before, scope.covers, report)
	if len(scope.args) == 1 || scope.args[0] == "-n" {
		s.requireHelmAgrees(t, report)
	}
}

type scope struct {
	args   []string
	covers func(resource string) bool
}

func (s *site) randomScope(random *rand.Rand) scope {
	everything := func(string) bool { return true }
	switch choice := random.IntN(10); {
	case choice < 5:
		return scope{[]string{"-n", s.name}, everything}
	case choice < 8:
		return scope{[]string{"--all"}, everything}
	default:
		resources := []string{"persistentvolumeclaims", "serviceaccounts", "secrets", "deployments", "jobs", "gadgets"}
		resource := resources[random.IntN(len(resources))]
		name := resource
		if resource == "gadgets" {
			name = s.definition()
		}
		return scope{[]string{name, "-n", s.name}, func(other string) bool { return other == resource }}
	}
}

// mishaps can happen in any order, each once.
var mishaps = map[string]func(*testing.T, *site){
	"delete the Deployment": func(t *testing.T, s *site) { s.remove(t, deployments, s.name, "web") },
	"make the Deployment again": func(t *testing.T, s *site) {
		s.remove(t, deployments, s.name, "web")
		s.makeDeployment(t)
	},
	"edit the Deployment": func(t *testing.T, s *site) {
		if s.find(t, deployments, s.name, "web") != nil {
			s.patch(t, deployments, s.name, "web", `{spec: {replicas: 2, template: {metadata: {labels: {edited: "yes"}}}}}`)
		}
	},
	"finish the Job": func(t *testing.T, s *site) {
		if s.find(t, jobs, s.name, "migrate") != nil {
			s.finishJob(t)
		}
	},
	"finish and delete the Job": func(t *testing.T, s *site) {
		s.finishJob(t)
		s.remove(t, jobs, s.name, "migrate")
	},
	"delete the CronJob":        func(t *testing.T, s *site) { s.remove(t, cronJobs, s.name, "daily") },
	"delete the retained claim": func(t *testing.T, s *site) { s.removeClaim(t, "data") },
	"delete the retained claim and its volume": func(t *testing.T, s *site) {
		if volume := s.removeClaim(t, "data"); volume != "" {
			s.remove(t, volumes, "", volume)
		}
	},
	"make a claim again": func(t *testing.T, s *site) {
		s.removeClaim(t, "scratch")
		s.makeClaim(t, "scratch", "Delete")
	},
	"retain a volume, and delete its claim": func(t *testing.T, s *site) {
		if volume := text(s.find(t, claims, s.name, "scratch"), "spec", "volumeName"); volume != "" {
			s.patch(t, volumes, "", volume, `{spec: {persistentVolumeReclaimPolicy: Retain}}`)
			s.removeClaim(t, "scratch")
		}
	},
	"add a claim":        func(t *testing.T, s *site) { s.makeClaim(t, "newer", "Delete") },
	"delete the account": func(t *testing.T, s *site) { s.removeAccount(t) },
	"make the account again": func(t *testing.T, s *site) {
		s.removeAccount(t)
		s.makeAccount(t)
	},
	"edit the Secret": func(t *testing.T, s *site) {
		if s.find(t, secrets, s.name, "login") != nil {
			s.patch(t, secrets, s.name, "login", `{stringData: {password: battery staple}}`)
		}
	},
	"delete the Secret": func(t *testing.T, s *site) { s.remove(t, secrets, s.name, "login") },
	"give the Service's port to another": func(t *testing.T, s *site) {
		web, err := s.client.CoreV1().Services(s.name).Get(t.Context(), "web", metav1.GetOptions{})
		require.NoError(t, err)
		s.remove(t, services, s.name, "web")
		s.create(t, services, s.name, fmt.Sprintf(`{kind: Service, metadata: {name: heir}, spec: {type: NodePort, ports: [{port: 80, nodePort: %d}]}}`, web.Spec.Ports[0].NodePort))
	},
	"delete a custom resource": func(t *testing.T, s *site) {
		if resource := s.storedGadgets(t); resource.Version != "" {
			s.remove(t, resource, s.name, "one")
		}
	},
	"edit a custom resource, and add one": func(t *testing.T, s *site) {
		if resource := s.storedGadgets(t); resource.Version != "" {
			s.makeGadget(t, "three")
			s.patch(t, resource, s.name, "two", `{spec: {size: large}}`)
		}
	},
	"migrate the custom resources": func(t *testing.T, s *site) {
		if s.storedGadgets(t).Version != "" {
			s.migrateGadgets(t)
		}
	},
	"delete the definition": func(t *testing.T, s *site) { s.remove(t, definitions, "", s.definition()) },
	"upgrade the release": func(t *testing.T, s *site) {
		s.helm(t, "upgrade", "--install", "store", chart, "-n", s.name, "--set", "image=bad")
	},
	"uninstall the release": func(t *testing.T, s *site) { s.helm(t, "uninstall", "store", "-n", s.name) },
}
