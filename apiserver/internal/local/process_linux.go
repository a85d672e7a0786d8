package local

import "syscall"

// Pdeathsig ends the child when its owner cannot, as after a test's timeout.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
