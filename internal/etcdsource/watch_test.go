package etcdsource

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestReleasesWhoseProgressCanOvertakeEventsAreNotFollowed(t *testing.T) {
	for release, want := range map[string]bool{"3.4.30": false, "3.4.31": true, "3.5.12": false, "3.5.13": true, "3.6.0-rc.1": true, "": false} {
		assert.Equal(t, want, progressFollowsEvents(release), release)
	}
}
