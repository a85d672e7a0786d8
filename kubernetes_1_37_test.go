//go:build !kubernetes1.38

package spannerstore

import (
	"testing"

	suite "k8s.io/apiserver/pkg/storage/testing"
)

func TestUpstreamSuiteOfThisMinor(t *testing.T) {
	runSuite(t, []suiteCase{
		{name: "Get", on: onBoth, run: plainly(suite.RunTestGet)},
		{name: "WatchDeleteEventObjectHaveLatestRV", on: onBoth, run: plainly(suite.RunTestWatchDeleteEventObjectHaveLatestRV)},
	})
}
