package schema

import (
	"fmt"
	"time"
)

// The bounds that Spanner puts on version retention.
const (
	LeastVersionRetention = time.Hour
	MostVersionRetention  = 7 * 24 * time.Hour
)

// SetVersionRetention returns the DDL that keeps versions for at least period.
// DDL takes no parameters, so databaseID must come from a parsed name.
func SetVersionRetention(databaseID string, period time.Duration) string {
	spelled := fmt.Sprintf("%dh", period/time.Hour)
	if period%time.Hour != 0 {
		spelled = fmt.Sprintf("%ds", (period+time.Second-1)/time.Second)
	}
	return fmt.Sprintf("ALTER DATABASE `%s` SET OPTIONS (version_retention_period = '%s')", databaseID, spelled)
}
