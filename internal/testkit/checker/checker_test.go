package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/spannerstore/spannerstore/internal/table"
)

// sound is a create, an update with an unknown outcome and a delete, as one list
// and two watches saw them.
func sound() (*History, Truth) {
	first, second, gone := Object{"k", "a", 1000}, Object{"k", "b", 2000}, Object{"k", "", 3000}
	before := &Watch{Start: 1, Events: []Event{{table.Created, first, 3}, {0, Object{Revision: 1500}, 4}, {table.Updated, second, 9}}}
	return &History{
			Operations: []Operation{
				{Call: 1, Return: 2, Verb: Put, Object: first, Outcome: Applied},
				{Call: 5, Return: 6, Verb: Put, Object: Object{Key: "k", Value: "b"}, Expect: 1000, Outcome: Unknown},
				{Call: 7, Return: 8, Verb: Get, Object: second},
				{Call: 12, Return: 13, Verb: Delete, Object: gone, Expect: 2000, Outcome: Applied},
			},
			Recovery: Recovery{Watches: []Settling{{"w", true, time.Second}}, Within: 10 * time.Second, BytesRead: 2 << 20, BytesOfHistory: 1 << 20, Servers: 1},
			Guest:    soundGuest(),
			Lists:    []List{{Call: 10, Return: 11, Revision: 2000, Latest: true, Items: []Object{second}}},
			Watches:  []*Watch{before, {Start: 2000, Resumes: before, Events: []Event{{table.Deleted, Object{"k", "b", 3000}, 14}}}},
		},
		Truth{Keeps: time.Hour, Log: []Change{{table.Created, first}, {table.Updated, second}, {table.Deleted, gone}}}
}

// soundGuest is an import that an abort took over, a client's create, and a drop of that.
func soundGuest() Guest {
	imported, own := Change{table.Created, Object{"i", "a", 200e3}}, Change{table.Created, Object{"o", "b", 600e3}}
	aborted, dropped := Change{table.Deleted, Object{"i", "", 400e3}}, Change{table.Deleted, Object{"o", "", 800e3}}
	return Guest{
		Log: []Change{imported, aborted, own, dropped},
		Commands: []Command{
			{Job: Import, Source: map[string]string{"i": "a"}, Claimed: 100e3, Last: 200e3, Changes: []Change{imported}},
			{Job: Abort, Claimed: 300e3, Last: 500e3, Changes: []Change{aborted}, Succeeded: 1},
			{Job: Drop, Planned: 600e3, Claimed: 700e3, Last: 900e3, Changes: []Change{dropped}, Succeeded: 3},
		},
		Reads: []List{{Call: 2, Revision: 600e3, Items: []Object{own.Object}}, {Call: 4, Revision: 900e3}},
	}
}

func TestASoundHistoryPasses(t *testing.T) {
	h, truth := sound()
	require.NoError(t, h.Check(truth))
}

func TestEachCheckerCatchesItsFault(t *testing.T) {
	for name, c := range map[string]struct {
		checker string
		spoil   func(*History, *Truth)
	}{
		"stale read": {"linearizable", func(h *History, _ *Truth) {
			h.AddOperation(Operation{Call: 20, Verb: Get, Object: Object{"k", "a", 1000}})
			h.Operations[4].Return = 21
		}},
		"lost write":           {"linearizable", func(_ *History, truth *Truth) { truth.Log = truth.Log[:2] }},
		"applied yet conflict": {"linearizable", func(h *History, _ *Truth) { h.Operations[1].Outcome = Conflict }},
		"early expiry": {"linearizable", func(h *History, _ *Truth) {
			h.Operations[1].TTL, h.Operations = time.Second, h.Operations[:3]
		}},
		"stale list":                          {"rising revisions", func(h *History, _ *Truth) { h.Lists[0].Revision = 1000 }},
		"bookmark from ahead":                 {"rising revisions", func(h *History, _ *Truth) { h.Watches[0].Events[1].Revision = 2500 }},
		"swapped events":                      {"ordered", func(h *History, _ *Truth) { slices.Reverse(h.Watches[0].Events) }},
		"repeated event":                      {"unique", func(h *History, _ *Truth) { h.Watches[0].Events[1] = h.Watches[0].Events[0] }},
		"missed event":                        {"complete", func(h *History, _ *Truth) { h.Watches[0].Events = h.Watches[0].Events[1:] }},
		"needless 410":                        {"resumable", func(h *History, _ *Truth) { h.Watches[1].ExpiredAt = 1e6 }},
		"needless 410 of a list":              {"exact lists", func(h *History, _ *Truth) { h.Lists[0].ExpiredAt = 1e6 }},
		"stuck watch":                         {"live", func(h *History, _ *Truth) { h.Recovery.Watches = []Settling{{Name: "w"}} }},
		"slow watch":                          {"live", func(h *History, _ *Truth) { h.Recovery.Watches = []Settling{{"w", true, time.Minute}} }},
		"history read over and over":          {"live", func(h *History, _ *Truth) { h.Recovery.BytesRead = 6 << 20 }},
		"seam":                                {"resumable", func(h *History, _ *Truth) { h.Watches[0].Events = h.Watches[0].Events[:2] }},
		"early bookmark":                      {"honest bookmarks", func(h *History, _ *Truth) { h.Watches[0].Events[1].Revision = 2000 }},
		"bookmark goes back":                  {"honest bookmarks", func(h *History, _ *Truth) { h.Watches[0].Events[1].Revision = 500 }},
		"wrong item":                          {"exact lists", func(h *History, _ *Truth) { h.Lists[0].Items[0].Value = "a" }},
		"write after a takeover":              {"harmless", func(h *History, _ *Truth) { h.Guest.Commands[0].Last = 350e3 }},
		"import of something else":            {"harmless", func(h *History, _ *Truth) { h.Guest.Commands[0].Source["i"] = "b" }},
		"drop of what is newer than its plan": {"harmless", func(h *History, _ *Truth) { h.Guest.Commands[2].Planned = 599e3 }},
		"abort of a client's object":          {"harmless", func(h *History, _ *Truth) { h.Guest.Commands[2].Job = Abort }},
		"earlier life":                        {"confined", func(h *History, _ *Truth) { h.Guest.Reads[0].Call = 4 }},
		"list during an import":               {"confined", func(h *History, _ *Truth) { h.Guest.Reads[1] = List{Revision: 150e3} }},
		"wrong count":                         {"exact lists", func(h *History, _ *Truth) { h.Lists[0].Remaining = map[int]int64{1: 1} }},
	} {
		t.Run(name, func(t *testing.T) {
			h, truth := sound()
			c.spoil(h, &truth)
			require.ErrorContains(t, h.Check(truth), c.checker+": ")
		})
	}
}
