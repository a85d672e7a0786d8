package incident

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// fewObjects is how many an action names one by one.
const fewObjects = 3

// Action is one thing that a person or a tool did.
type Action struct {
	// Number counts from 1.
	Number int
	// First and Last are the revisions of its author's first and last change.
	First, Last revision.Revision
	Author      Author

	// selected means that it has reached an object that the user asked about.
	selected bool
	objects  map[stored.Location]*effect
	// direct has the objects that its author wrote, in order.
	direct []stored.Location

	// release is set for a run of Helm. recorded is the number of the Helm revision that the run added, if any.
	release  stored.Release
	recorded int
	// waiting means that Helm has yet to mark that revision as done.
	waiting bool
	// superseded means that Helm has run on the release again.
	superseded bool
}

// effect is the sum of an action's changes to one object.
type effect struct {
	verb   Verb
	direct bool
}

// remade is the effect of a deletion and then a creation.
const remade Verb = "deleted and made again"

func (a *Action) apply(c Change) *effect {
	e, known := a.objects[c.Location]
	switch {
	case !known:
		e = &effect{verb: c.Verb()}
		a.objects[c.Location] = e
	case e.verb == Deleted && c.Verb() == Created:
		e.verb = remade
	case c.Verb() == Deleted:
		e.verb = Deleted
	}
	return e
}

// addConsequence leaves what the author did to an object as it is told.
func (a *Action) addConsequence(c Change) {
	if e := a.objects[c.Location]; e == nil || !e.direct {
		a.apply(c)
	}
}

func (a *Action) addDirect(c Change, author Author) {
	if e := a.apply(c); !e.direct {
		e.direct = true
		a.direct = append(a.direct, c.Location)
	}
	a.Last = c.Revision
	if a.Author.User == "" && author.User != "" || a.Author.Manager == "" && a.Author.User == author.User {
		a.Author = author
	}
	switch _, revision := c.HelmRecord(); {
	case a.release.Name == "":
	case revision > 0 && c.Verb() == Created:
		a.recorded, a.waiting = revision, true
	case revision == a.recorded:
		a.waiting = false
	}
}

// continuedBy reports whether a change comes soon enough to be from the same command. The action may be nil.
func (a *Action) continuedBy(c Change) bool {
	if a == nil {
		return false
	}
	pause := c.Revision.Timestamp().Sub(a.Last.Timestamp())
	if isHelmRecord(c.Location) && c.Verb() == Created {
		return a.recorded == 0 && pause < commandPause
	}
	// The deletion of a namespace or a definition is an action by itself.
	if a.release.Name == "" && a.direct[0].Resource.ContainsObjects() && len(a.direct) == 1 && a.objects[a.direct[0]].verb == Deleted {
		return false
	}
	return a.waiting && pause < helmTimeout || pause < commandPause
}

// did reports whether the action's author did something to an object.
func (a *Action) did(verb Verb) bool {
	return slices.ContainsFunc(a.direct, func(at stored.Location) bool {
		done := a.objects[at].verb
		return done == verb || done == remade && (verb == Created || verb == Deleted)
	})
}

// String says what was done, and what followed.
func (a *Action) String() string {
	var with string
	var followed []string
	for _, verb := range []Verb{Deleted, remade, Created, Changed} {
		count := 0
		for _, e := range a.objects {
			if !e.direct && e.verb == verb {
				count++
			}
		}
		switch {
		case count == 0:
		case verb == Deleted && a.did(Deleted):
			with = fmt.Sprintf(", and %s with it", english.Plural(count, "object", ""))
		default:
			followed = append(followed, fmt.Sprintf("%d %s", count, verb))
		}
	}
	if len(followed) == 0 {
		return a.describeDirect() + with
	}
	return fmt.Sprintf("%s%s (then %s)", a.describeDirect(), with, strings.Join(followed, ", "))
}

func (a *Action) describeDirect() string {
	var parts []string
	for _, verb := range []Verb{Deleted, remade, Created, Changed, Edited} {
		var names []string
		for _, at := range a.direct {
			if a.objects[at].verb == verb && (a.release.Name == "" || !isHelmRecord(at)) {
				names = append(names, nameOf(at))
			}
		}
		if len(names) > fewObjects {
			names = append(names[:fewObjects-1], fmt.Sprintf("%d more", len(names)-fewObjects+1))
		}
		if len(names) > 0 {
			parts = append(parts, english.WordSeries(names, "and")+" "+string(verb))
		}
	}
	told := strings.Join(parts, ", ")
	if a.release.Name != "" {
		return strings.TrimSuffix(a.describeRelease()+": "+told, ": ")
	}
	namespaces := sets.New[string]()
	for _, at := range a.direct {
		namespaces.Insert(stored.ShellWord(at.Namespace))
	}
	switch namespaces.Delete(stored.ShellWord("")); {
	case namespaces.Len() > fewObjects:
		told += fmt.Sprintf(" in %d namespaces", namespaces.Len())
	case namespaces.Len() > 0:
		told += " in " + english.WordSeries(sets.List(namespaces), "and")
	}
	return told
}

func (a *Action) describeRelease() string {
	release := fmt.Sprintf("release %s in %s", stored.ShellWord(a.release.Name), stored.ShellWord(a.release.Namespace))
	switch {
	case a.recorded == 1:
		return release + " installed"
	case a.recorded > 1:
		return fmt.Sprintf("%s moved to revision %d", release, a.recorded)
	case a.did(Deleted) && slices.ContainsFunc(a.direct, func(at stored.Location) bool { return !isHelmRecord(at) }):
		return release + " uninstalled"
	default:
		return "the records of " + release + " changed"
	}
}

func nameOf(at stored.Location) string {
	if at.Resource == stored.Namespaces {
		return "namespace " + stored.ShellWord(at.Name)
	}
	return at.String()
}

// Objects returns those that its author wrote, in order.
func (a *Action) Objects() []stored.Location { return a.direct }

// Created reports whether its author created an object, other than in place of one that it had deleted.
func (a *Action) Created() bool {
	return slices.ContainsFunc(a.direct, func(at stored.Location) bool { return a.objects[at].verb == Created })
}

// HelmUndo returns the command with which Helm takes back an installation or an upgrade, or "" for any other action.
// A restore would leave Helm's records in disagreement. The command is exact only if the action is the release's latest.
func (a *Action) HelmUndo() (command string, latest bool) {
	switch {
	case a.recorded > 1:
		command = a.release.Rollback(a.recorded - 1)
	case a.recorded == 1 && !a.did(Changed) && !a.did(Deleted):
		command = fmt.Sprintf("helm uninstall %s -n %s", stored.ShellWord(a.release.Name), stored.ShellWord(a.release.Namespace))
	}
	return command, !a.superseded
}

// isHelmRecord reports whether Helm keeps a revision of a release at a location.
func isHelmRecord(at stored.Location) bool {
	_, revision := at.HelmRecord()
	return revision > 0
}
