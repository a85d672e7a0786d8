// Package progress lets long work say how far it has come.
package progress

// Reporter hears of the work. Its methods are called from one goroutine at a time.
type Reporter interface {
	// Begin starts a phase of total objects, or of an unknown number if total
	// is negative. It ends the phase before it.
	Begin(phase string, total int64)
	// Advance counts objects as done.
	Advance(objects int)
}

// Silent is the Reporter that reports nothing.
type Silent struct{}

// Begin implements Reporter.
func (Silent) Begin(string, int64) {}

// Advance implements Reporter.
func (Silent) Advance(int) {}
