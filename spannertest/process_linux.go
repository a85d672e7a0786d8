package spannertest

import "syscall"

// childAttributes keep a terminal's Ctrl-C from the emulator, so that its clients
// can stop first, and end it if this process dies without calling Stop.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
}
