package incident

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
	"github.com/spannerstore/spannerstore/internal/revision"
)

// fewObjects is how many an action names one by one.
const fewObjects = 3

// Action is one thing that a person or a tool did.
type Action struct {
	// First is the revision of its first change.
	First  revision.Revision
	Author Author

	objects map[stored.Location]*effect
	// direct has the objects that its author wrote, in order. last is the time of the latest such write.
	direct []stored.Location
	last   time.Time

	// release is set for a run of Helm. recorded is the number of the Helm revision that the run added, if any.
	release  stored.Release
	recorded int
	// waiting means that Helm has yet to mark that revision as done.
	waiting bool
}

// effect is the sum of an action's changes to one object.
type effect struct {
	verb   Verb
	direct bool
	// replaceable means that Kubernetes made the object, and would again.
	replaceable bool
}

// remade is the effect of a deletion and then a creation.
const remade Verb = "deleted and made again"

func (a *Action) apply(c Change) *effect {
	e, known := a.objects[c.Location]
	switch {
	case !known:
		e = &effect{verb: c.Verb(), replaceable: c.object().MadeByCluster()}
		a.objects[c.Location] = e
	case e.verb == Deleted && c.Verb() == Created:
		e.verb = remade
	case c.Verb() == Deleted:
		e.verb = Deleted
	}
	return e
}

func (a *Action) addDirect(c Change, author Author) {
	if e := a.apply(c); !e.direct {
		e.direct = true
		a.direct = append(a.direct, c.Location)
	}
	a.last = c.time()
	if a.Author.User == "" && author.User != "" {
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
	pause := c.time().Sub(a.last)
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
	if namespace := a.direct[0].Namespace; namespace != "" {
		told += " in " + stored.ShellWord(namespace)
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

// Undo returns the command lines that take the action back. restore gives the start of one that goes back to a revision.
func (a *Action) Undo(restore func(at revision.Revision) string) (commands []string) {
	if a.recorded > 1 {
		// A restore would have to prune Helm's record, and with it all else that is newer in the namespace.
		return []string{a.release.Rollback(a.recorded - 1)}
	}
	if a.recorded == 1 && !a.did(Changed) && !a.did(Deleted) {
		return []string{fmt.Sprintf("helm uninstall %s -n %s", stored.ShellWord(a.release.Name), stored.ShellWord(a.release.Namespace))}
	}
	scopes := a.scopes()
	for _, scope := range slices.Sorted(maps.Keys(scopes)) {
		commands = append(commands, restore(a.First-1)+" "+scope+scopes[scope])
	}
	return commands
}

// scopes returns the arguments of a few restores, such as "-n shop", each with the flag that it needs.
// They cover as little as they can, and leave out what Kubernetes makes again by itself.
func (a *Action) scopes() map[string]string {
	var needed []stored.Location
	for at, e := range a.objects {
		if e.direct || e.verb == Deleted && !e.replaceable {
			needed = append(needed, at)
		}
	}
	scopes := map[string]string{}
	for _, at := range needed {
		scope, verb := at.Arguments(), a.objects[at].verb
		_, withNamespace := a.objects[stored.Location{Resource: stored.Namespaces, Name: at.Namespace}]
		_, withDefinition := a.objects[stored.Location{Resource: stored.CustomResourceDefinitions, Name: at.Resource.Name}]
		switch {
		case at.Resource == stored.Namespaces && verb != Changed:
			scope = "-n " + stored.ShellWord(at.Name)
		case withDefinition, len(needed) > fewObjects && at.Namespace == "" && at.Resource != stored.Volumes:
			scope = stored.ShellWord(at.Resource.Name) + " -A"
		case withNamespace, len(needed) > fewObjects && at.Namespace != "":
			scope = "-n " + stored.ShellWord(at.Namespace)
		}
		switch {
		case verb == Created:
			scopes[scope] = " --prune"
		case verb == remade && scope == at.Arguments():
			scopes[scope] = " --force"
		default:
			scopes[scope] += ""
		}
	}
	return scopes
}

// isHelmRecord reports whether Helm keeps a revision of a release at a location.
func isHelmRecord(at stored.Location) bool {
	_, revision := at.HelmRecord()
	return revision > 0
}
