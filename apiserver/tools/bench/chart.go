package main

import (
	"fmt"
	"html"
	"math"
	"os"
	"strings"
)

// writeChart draws how many times better or worse than etcd each other backend is, on a logarithmic scale.
func (r results) writeChart(path string) error {
	const width, top, row, bar, middle, doubling = 900, 70, 46, 11, 610, 56
	colours := map[string]string{spannerName: "#1a73e8", endpointName: "#8ab4f8", kineName: "#9aa0a6"}
	charted := []*figure{&manyOnOne, &loneClient, &eventOnSame, &eventOnOther, &repeatedPatch, &idleGet, &idleListOnOther}
	var svg strings.Builder
	text := func(x, y float64, anchor, words string) {
		fmt.Fprintf(&svg, `<text x="%.0f" y="%.0f" text-anchor="%s">%s</text>`+"\n", x, y, anchor, html.EscapeString(words))
	}
	box := func(x, y, width, height float64, colour string) {
		fmt.Fprintf(&svg, `<rect x="%.1f" y="%.0f" width="%.1f" height="%.0f" fill="%s"/>`+"\n", x, y, width, height, colour)
	}
	height := float64(top + row*len(charted))
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %.0f" font-family="sans-serif" font-size="12">`+"\n", width, height)
	box(0, 0, width, height, "white")
	text(middle-10, top-14, "end", "← times worse than etcd")
	text(middle+10, top-14, "start", "times better than etcd →")
	for i, key := range [][2]string{{spannerName, "Library, on the emulator"}, {endpointName, "Endpoint, on the emulator"}, {kineName, "kine, on SQLite"}} {
		x := float64(16 + 190*i)
		box(x, 14, bar, bar, colours[key[0]])
		text(x+bar+6, 24, "start", key[1])
		for n, f := range charted {
			if r[f][key[0]] == nil || r[f][etcdName] == nil {
				return fmt.Errorf("the chart needs %q on %s and on etcd", f.label, key[0])
			}
			own, etcd := median(r[f][key[0]]), median(r[f][etcdName])
			length, y := doubling*math.Log2(etcd/own), float64(top+n*row+i*(bar+1))
			if f.moreIsBetter {
				length = -length
			}
			box(middle+min(length, 0), y, math.Abs(length), bar, colours[key[0]])
			text(middle+max(length, 0)+4, y+bar-1, "start", fmt.Sprintf("%.1f", max(own/etcd, etcd/own)))
		}
	}
	for n, f := range charted {
		text(16, float64(top+n*row+2*bar), "start", f.label)
	}
	box(middle, top-24, 1, height-top+18, "black")
	return os.WriteFile(path, []byte(svg.String()+"</svg>\n"), 0o644) //nolint:gosec // It is for the docs.
}
