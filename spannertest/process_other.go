//go:build !linux

package spannertest

import "syscall"

func childAttributes() *syscall.SysProcAttr { return nil }
