package replica

import (
	"bytes"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"
)

// reloaded is a value that is loaded again whenever its files have changed. While
// they cannot be used, as in the middle of a rotation, it keeps the last value.
type reloaded[Value any] struct {
	paths      []string
	load       func() (Value, error)
	complaints rate.Sometimes

	mu sync.Mutex
	// contents are those of the files that value came from.
	contents [][]byte
	value    Value
}

func newReloaded[Value any](load func() (Value, error), paths ...string) (*reloaded[Value], error) {
	r := &reloaded[Value]{paths: paths, load: load, complaints: rate.Sometimes{Interval: time.Minute}}
	return r, r.refresh()
}

func (r *reloaded[Value]) current() Value {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.refresh(); err != nil {
		r.complaints.Do(func() {
			klog.ErrorS(err, "The files cannot be used, so the earlier ones stay in force", "files", r.paths)
		})
	}
	return r.value
}

func (r *reloaded[Value]) refresh() error {
	contents := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		contents[i], _ = os.ReadFile(path) // load reports a file that cannot be read.
	}
	if slices.EqualFunc(contents, r.contents, bytes.Equal) {
		return nil
	}
	value, err := r.load()
	if err == nil {
		r.contents, r.value = contents, value
	}
	return err
}
