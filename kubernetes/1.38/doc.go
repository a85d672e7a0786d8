// Package kubernetes138 pins Kubernetes 1.38, for the workspace beside it. It has
// the tests that import packages which 1.37 lacks, as `go mod tidy` would see those
// in the other modules, whatever their build tag.
package kubernetes138
