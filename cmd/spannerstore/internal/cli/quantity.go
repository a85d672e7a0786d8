package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/spannerstore/spannerstore/internal/size"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// rateFlag is a number of writes a second.
type rateFlag int64

func (f *rateFlag) Type() string { return "rate" }

func (f *rateFlag) String() string {
	if *f <= 0 {
		return ""
	}
	return strconv.FormatInt(int64(*f), 10)
}

func (f *rateFlag) Set(text string) error {
	rate, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(text), "/s"), 10, 32)
	if err != nil || rate < 1 {
		return errors.New("give a whole number of writes a second, such as 200")
	}
	*f = rateFlag(rate)
	return nil
}

// quotaFlag is a size.Flag or a rateFlag that also takes the words none and default.
type quotaFlag struct {
	pflag.Value
	quota *int64
}

func bytesQuota(quota *int64) quotaFlag { return quotaFlag{(*size.Flag)(quota), quota} }
func rateQuota(quota *int64) quotaFlag  { return quotaFlag{(*rateFlag)(quota), quota} }

func (f quotaFlag) Set(text string) error {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "none":
		*f.quota = usage.Unlimited
	case "default":
		*f.quota = 0
	default:
		if err := f.Value.Set(text); err != nil {
			return fmt.Errorf("%w, or none, or default", err)
		}
	}
	return nil
}
