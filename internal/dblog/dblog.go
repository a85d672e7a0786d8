// Package dblog is the log of one database: every line names it, and failures that repeat are limited.
package dblog

import (
	"sync"
	"time"

	"k8s.io/klog/v2"
)

// errorInterval keeps an outage, in which every call fails, to a few lines a minute.
const errorInterval = 15 * time.Second

// Log writes lines that name their database. It is safe for concurrent use.
type Log struct {
	klog.Logger

	mu sync.Mutex
	// failures has an entry for each message.
	failures map[string]*failure
}

type failure struct {
	logged   time.Time
	unlogged int
}

// New returns a database's log.
func New(database string) *Log {
	return &Log{Logger: klog.Background().WithValues("database", database), failures: map[string]*failure{}}
}

// Failure logs an error at default verbosity, unless the same message was logged a moment ago.
func (l *Log) Failure(err error, message string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	last := l.failures[message]
	if last == nil {
		last = &failure{}
		l.failures[message] = last
	} else if time.Since(last.logged) < errorInterval {
		last.unlogged++
		return
	}
	l.WithCallDepth(1).Error(err, message, "timesSinceLastLine", last.unlogged+1)
	*last = failure{logged: time.Now()}
}
