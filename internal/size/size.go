// Package size reads the sizes that flags take, for the apiserver and the command alike.
package size

import (
	"errors"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
)

// Flag is a pflag.Value for a number of bytes, written as Kubernetes or a person would.
type Flag int64

// Type implements pflag.Value.
func (*Flag) Type() string { return "size" }

// String implements pflag.Value.
func (f *Flag) String() string {
	if *f <= 0 {
		return ""
	}
	return humanize.IBytes(uint64(*f))
}

// Set implements pflag.Value.
func (f *Flag) Set(text string) error {
	text = strings.TrimSpace(text)
	bytes, err := humanize.ParseBytes(text)
	// A bare 8 has lost its unit. 1,5Gi could be either of two sizes, and to Kubernetes 256m is a quarter of a byte.
	ambiguous := bytes < 1<<10 || strings.Contains(text, ",") || strings.HasSuffix(text, "m")
	if err != nil || ambiguous || bytes > math.MaxInt64/4 {
		return errors.New("give a size of at least 1Ki, with its unit and no comma, such as 256Mi or 1.5Gi")
	}
	*f = Flag(bytes)
	return nil
}
