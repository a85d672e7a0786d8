package table

import (
	"errors"
	"fmt"
	"iter"
	"testing"

	"github.com/stretchr/testify/require"
)

var errBroken = errors.New("broken")

// rowsOf yields a row for each letter, and fails at an exclamation mark.
func rowsOf(letters string) iter.Seq2[Row, error] {
	return func(yield func(Row, error) bool) {
		for _, letter := range letters {
			if letter == '!' {
				yield(Row{}, errBroken)
				return
			}
			if !yield(Row{Key: string(letter)}, nil) {
				return
			}
		}
	}
}

func TestJoinPairsKeysAndStopsAtAnError(t *testing.T) {
	for sides, want := range map[[2]string][]string{
		{"", ""}:        nil,
		{"abd", "bcde"}: {"a true false", "b true true", "c false true", "d true true", "e false true"},
		{"a!", "ab"}:    {"a true true", "broken"},
		{"ab", "!"}:     {"broken"},
	} {
		var got []string
		for pair, err := range Join(rowsOf(sides[0]), rowsOf(sides[1])) {
			if err != nil {
				got = append(got, err.Error())
			} else {
				got = append(got, fmt.Sprint(pair.Key, " ", pair.Left != nil, pair.Right != nil))
			}
		}
		require.Equal(t, want, got, sides)
	}
}
