package main

import "strings"

// differences maps a test, with its subtests, to the row of docs/endpoint.md's table that it depends on.
var differences = map[string]string{}

func differenceBehind(test string) string {
	for name, difference := range differences {
		if test == name || strings.HasPrefix(test, name+"/") {
			return difference
		}
	}
	return ""
}
