package rules

import (
	"fmt"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// releaseHistory is what has become of a Helm release's records. They go back together or not at all:
// an old record beside a newer one would make two revisions "deployed".
type releaseHistory struct {
	// then is the latest revision in the past, and record is where that is stored.
	then   int
	record stored.Location
	// staying is the latest revision that was added since and that the restore cannot prune.
	staying     int
	reinstalled bool
}

func (j *Judge) historyOf(release stored.Release) *releaseHistory {
	if known, found := j.releases[release]; found {
		return known
	}
	h := &releaseHistory{}
	for _, prefix := range release.RecordPrefixes() {
		for c := range j.cluster.Cases(prefix) {
			of, revision := c.HelmRecord()
			switch {
			case of != release:
			case c.Past == nil && (!j.Prune || !c.Selected):
				h.staying = max(h.staying, revision)
			case c.Past != nil:
				// The first records of a new installation can have the names of the old one's.
				h.reinstalled = h.reinstalled || c.madeAgain()
				if revision > h.then {
					h.then, h.record = revision, c.Location
				}
			}
		}
	}
	h.reinstalled = h.reinstalled || 0 < h.staying && h.staying < h.then
	j.releases[release] = h
	return h
}

// disagreement says what to do if the records cannot go back.
func (h *releaseHistory) disagreement(release stored.Release) string {
	switch {
	case h.reinstalled:
		return fmt.Sprintf("The Helm release %s was installed again since, and Helm knows only that installation. Change it with `helm upgrade`.", stored.ShellWord(release.Name))
	case h.then > 0 && h.staying > 0:
		return h.rollBack(release)
	}
	return ""
}

func (h *releaseHistory) rollBack(release stored.Release) string {
	return fmt.Sprintf("Helm has recorded a later revision. To make it agree, run `%s`.", release.Rollback(h.then))
}

func (j *Judge) helmAgrees(d *draft) string {
	if release, revision := d.HelmRecord(); revision > 0 {
		return j.historyOf(release).disagreement(release)
	}
	release := d.Write.HelmRelease()
	if release.Name == "" {
		return ""
	}
	switch h := j.historyOf(release); {
	case h.then == 0:
	case h.disagreement(release) != "":
		d.note(h.disagreement(release))
	case !j.resultAt(h.record).exists:
		d.note(fmt.Sprintf("Helm has no record of its release any more. Bring that back with %s.", j.command(h.record)))
	case j.resultAt(h.record).action == Leave:
		d.note(fmt.Sprintf("Helm's record of its release cannot be restored. If `helm history` shows a later revision, run `%s`.", release.Rollback(h.then)))
	}
	return ""
}

// helmCanForget keeps a newer record unless the one before it becomes "deployed" again.
func (j *Judge) helmCanForget(d *draft) string {
	release, revision := d.HelmRecord()
	if revision == 0 {
		return ""
	}
	h := j.historyOf(release)
	if h.then == 0 || h.disagreement(release) != "" {
		return h.disagreement(release)
	}
	if action := j.resultAt(h.record).action; action != Revert && action != Revive && !j.cluster.Case(h.record).sameBytes() {
		return h.rollBack(release)
	}
	d.Needs = append(d.Needs, h.record)
	return ""
}
