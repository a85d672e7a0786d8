package top

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/spannerstore/spannerstore/cmd/spannerstore/internal/stored"
)

// This file finds the writes that achieve nothing.

const (
	// mostFields is how many of an object's fields are watched for a fight.
	mostFields = 24
	// leastTurns is how often a field must go back to the manager before the last, for that to be a fight.
	leastTurns = 2
	// truce is how long a field must be left alone for a view that goes on to drop its fight. Tools that sync do so every few minutes.
	truce = 15 * time.Minute
	// recentTime is how far from a write a Unix time in it can be.
	recentTime = 30 * 24 * time.Hour
)

var (
	writtenTime = regexp.MustCompile(`\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(.{0,12} m=[+-][\d.]+)?`)
	// unixTime is in seconds, or in thousandths, millionths or billionths of one.
	unixTime = regexp.MustCompile(`\b\d{10}(\d{3}){0,3}(\.\d+)?\b`)
)

// onlyTimestamps reports whether a write changed nothing else. One that changed nothing at all has still renewed its manager's time.
func onlyTimestamps(differences []stored.Difference, at time.Time) bool {
	return !slices.ContainsFunc(differences, func(d stored.Difference) bool {
		return d.Before == nil || d.After == nil || withoutTimes(d.Before, at) != withoutTimes(d.After, at)
	})
}

func withoutTimes(field any, at time.Time) string {
	text := fmt.Sprint(field)
	if number, isFraction := field.(float64); isFraction {
		text = strconv.FormatFloat(number, 'f', -1, 64)
	}
	return unixTime.ReplaceAllStringFunc(writtenTime.ReplaceAllString(text, "TIME"), func(digits string) string {
		seconds, _ := strconv.ParseInt(digits[:10], 10, 64) // The pattern has matched them.
		if at.Sub(time.Unix(seconds, 0)).Abs() < recentTime {
			return "TIME"
		}
		return digits
	})
}

// fieldHistory has who changed some of an object's fields, the field that changed last at its end.
type fieldHistory struct{ fields []field }

type field struct {
	path           string
	last, previous string
	turns          int
	// taken is when it last went to another manager.
	taken time.Time
}

func (h *fieldHistory) add(differences []stored.Difference, manager string, at time.Time) {
	for _, d := range differences[:min(len(differences), mostFields)] {
		// Every controller adds a finalizer of its own to one list, and every kubectl apply rewrites its copy of the object.
		if d.Path.StartsWith("metadata", "finalizers") || d.Path.StartsWith("metadata", "annotations", corev1.LastAppliedConfigAnnotation) {
			continue
		}
		path := d.Path.String()
		f := h.take(path[:min(len(path), longestName)])
		switch manager {
		case f.last:
		case f.previous:
			f.previous, f.last, f.taken, f.turns = f.last, manager, at, f.turns+1
		default:
			f.previous, f.last, f.taken, f.turns = f.last, manager, at, 0
		}
		h.fields = append(h.fields, f)
	}
}

// take removes a field from the history, or makes room for it.
func (h *fieldHistory) take(path string) field {
	taken := field{path: path}
	place := slices.IndexFunc(h.fields, func(f field) bool { return f.path == path })
	switch {
	case place >= 0:
		taken = h.fields[place]
	case len(h.fields) < mostFields:
		return taken
	default:
		place = max(slices.IndexFunc(h.fields, func(f field) bool { return f.previous == "" }), 0)
	}
	h.fields = slices.Delete(h.fields, place, place+1)
	return taken
}
