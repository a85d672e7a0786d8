// Package diagnosis has the error that tells an operator what to do about it.
package diagnosis

// Error is a cause and its fix, which reports show apart.
type Error struct {
	Cause, Fix string
	// Evidence is the error that led to the diagnosis, if there was one.
	Evidence error
}

func (e *Error) Error() string {
	if e.Evidence == nil {
		return e.Cause + ": " + e.Fix
	}
	return e.Cause + ": " + e.Fix + " (" + e.Evidence.Error() + ")"
}

func (e *Error) Unwrap() error { return e.Evidence }
