package spannertest

import (
	"sync"

	"github.com/spannerstore/spannerstore/internal/spannerdb"
)

// spentKept is far below the emulator's limit of 100 databases.
const spentKept = 20

// spent has, for each emulator that this process runs, the databases whose tests have ended.
// The emulator goes on with a call after its client has gone, and can hang or crash if the
// database is dropped meanwhile. So a database is dropped only some tests later.
var spent = spentDatabases{byHost: map[string][]spannerdb.Name{}}

type spentDatabases struct {
	mu     sync.Mutex
	byHost map[string][]spannerdb.Name
}

func (s *spentDatabases) open(host string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.byHost[host] = nil
}

func (s *spentDatabases) close(host string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byHost, host)
}

// add returns the database to drop now, if any. On a host that outlives this process, that is name itself.
func (s *spentDatabases) add(host string, name spannerdb.Name) (due spannerdb.Name, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	names, ours := s.byHost[host]
	if !ours {
		return name, true
	}
	if names = append(names, name); len(names) > spentKept {
		due, found, names = names[0], true, names[1:]
	}
	s.byHost[host] = names
	return due, found
}
