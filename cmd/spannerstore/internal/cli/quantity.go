package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spannerstore/spannerstore/internal/size"
	"github.com/spannerstore/spannerstore/internal/usage"
)

// quotaFlag is a number that may also be given as none or default.
type quotaFlag struct {
	kind      string
	quota     *int64
	setNumber func(text string) error
}

func bytesQuota(quota *int64) quotaFlag { return quotaFlag{"size", quota, (*size.Flag)(quota).Set} }

func rateQuota(quota *int64) quotaFlag {
	return quotaFlag{"rate", quota, func(text string) error {
		rate, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(text), "/s"), 10, 32)
		if err != nil || rate < 1 {
			return errors.New("give a whole number of writes a second, such as 200")
		}
		*quota = rate
		return nil
	}}
}

func (f quotaFlag) Type() string { return f.kind }
func (quotaFlag) String() string { return "" }

func (f quotaFlag) Set(text string) error {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "none":
		*f.quota = usage.Unlimited
	case "default":
		*f.quota = 0
	default:
		if err := f.setNumber(text); err != nil {
			return fmt.Errorf("%w, or none, or default", err)
		}
	}
	return nil
}
