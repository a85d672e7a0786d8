package main

import (
	_ "embed"
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/onsi/ginkgo/v2/reporters"
)

const (
	quickSpecs = "quick"
	nodeSpecs  = "nodes"
	everySpec  = "every"

	conformanceTag = `\[Conformance\]`
	passedFile     = "passed.txt"
)

// passOnEtcd is the passedFile of `-specs every -etcd`.
//
//go:embed pass-on-etcd.txt
var passOnEtcd string

// quickFocus selects the conformance specs of these suites.
var quickFocus = anyOf(
	`\[sig-api-machinery\] `,
	`\[sig-auth\] SubjectReview `,
	`\[sig-instrumentation\] Events `,
	`\[sig-network\] Ingress(Class)? API `,
	`\[sig-node\] (Lease|PodTemplates) `,
	`\[sig-storage\] (PersistentVolumes|StorageClasses) CSI Conformance `,
) + `.*` + conformanceTag

// quickSkip removes from them the specs that need a node.
var quickSkip = anyOf(
	`\] (AdmissionWebhook|Aggregator|CustomResourceConversionWebhook|CustomResourceFieldSelectors|OrderedNamespaceDeletion|WebSocket streaming) `,
	`Garbage collector should (keep the rc around|not delete dependents|orphan pods created by rc if delete options say so)`,
	`Namespaces should ensure that all pods are removed`,
)

func selectionFlags(specs string) ([]string, error) {
	switch specs {
	case quickSpecs:
		return []string{"--ginkgo.focus=" + quickFocus, "--ginkgo.skip=" + quickSkip}, nil
	case nodeSpecs:
		return []string{"--ginkgo.focus=" + anyOf(strings.Split(regexp.QuoteMeta(strings.TrimSpace(passOnEtcd)), "\n")...)}, nil
	case everySpec:
		return []string{"--ginkgo.focus=" + conformanceTag}, nil
	}
	return nil, fmt.Errorf("-specs must be %s, %s or %s", quickSpecs, nodeSpecs, everySpec)
}

func anyOf(patterns ...string) string { return "(" + strings.Join(patterns, "|") + ")" }

// writePassed lists the specs that the JUnit report in dir has as passed.
func writePassed(dir string) error {
	text, err := os.ReadFile(filepath.Join(dir, "junit_01.xml"))
	if err != nil {
		return err
	}
	var report reporters.JUnitTestSuites
	if err := xml.Unmarshal(text, &report); err != nil {
		return err
	}
	var passed []string
	for _, suite := range report.TestSuites {
		for _, spec := range suite.TestCases {
			if name, ok := strings.CutPrefix(spec.Name, "[It] "); ok && spec.Status == "passed" {
				passed = append(passed, name+"\n")
			}
		}
	}
	slices.Sort(passed)
	return os.WriteFile(filepath.Join(dir, passedFile), []byte(strings.Join(passed, "")), 0o600)
}
