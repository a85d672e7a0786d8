package stored

import (
	"regexp"
	"strconv"
)

// Release is a Helm release.
type Release struct{ Namespace, Name string }

const recordPrefix = "sh.helm.release.v1."

var recordName = regexp.MustCompile(`^` + regexp.QuoteMeta(recordPrefix) + `(.+)\.v(\d+)$`)

// HelmRecord returns the release and the revision that the object at l records. The revision is 0 for any other object.
// It needs only the name, so it works for encrypted records too.
func (l Location) HelmRecord() (release Release, revision int) {
	match := recordName.FindStringSubmatch(l.Name)
	if match == nil || l.Resource != Secrets && l.Resource != ConfigMaps {
		return Release{}, 0
	}
	revision, _ = strconv.Atoi(match[2]) // Helm writes no number that overflows.
	return Release{l.Namespace, match[1]}, revision
}

// HelmRelease returns the release that the object is a part of, or the zero Release.
func (o *Object) HelmRelease() Release {
	annotations := o.Meta().Annotations
	return Release{annotations["meta.helm.sh/release-namespace"], annotations["meta.helm.sh/release-name"]}
}

// RecordPrefixes returns how the keys of the release's records start, for each of Helm's storage drivers.
func (r Release) RecordPrefixes() []string {
	name := recordPrefix + r.Name + ".v"
	return []string{Location{Secrets, r.Namespace, name}.Key(), Location{ConfigMaps, r.Namespace, name}.Key()}
}

// Rollback returns the command that takes the release back to a revision.
func (r Release) Rollback(revision int) string {
	return "helm rollback " + ShellWord(r.Name) + " " + strconv.Itoa(revision) + " -n " + ShellWord(r.Namespace)
}
