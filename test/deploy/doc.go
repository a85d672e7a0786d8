// Package deploy tests the files in deploy/. The tests that need other projects' tools
// have the build tag deploy, and `make test-deploy` installs those and runs them.
package deploy
