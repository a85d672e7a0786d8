package local

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
)

// withoutElection spares a lone leader the exit that follows a pause of the machine.
const withoutElection = "--leader-elect=false"

// Components are the processes that work through an apiserver. Their binaries are
// beside the apiserver's, and their files beside its log. They listen on no port.
type Components struct {
	// Lost is done once one of them has ended, and its cause says how.
	Lost context.Context

	lose      context.CancelCauseFunc
	processes []*Process
}

// NewComponents returns an empty set, whose Lost ends with ctx too.
func NewComponents(ctx context.Context) *Components {
	c := &Components{}
	c.Lost, c.lose = context.WithCancelCause(ctx)
	return c
}

// StartControllerManager starts upstream's kube-controller-manager.
func (c *Components) StartControllerManager(on *APIServer, flags ...string) error {
	return c.start(on, "kube-controller-manager", append([]string{
		"--secure-port=0", withoutElection,
		"--root-ca-file=" + on.Credentials.CAFile,
		"--service-account-private-key-file=" + on.Credentials.ServiceAccountKeyFile,
		// It would create this directory under /usr.
		"--flex-volume-plugin-dir=" + on.dir(),
	}, flags...))
}

// StartScheduler starts upstream's kube-scheduler.
func (c *Components) StartScheduler(on *APIServer, flags ...string) error {
	return c.start(on, "kube-scheduler", append([]string{"--secure-port=0", withoutElection}, flags...))
}

func (c *Components) start(on *APIServer, name string, flags []string) error {
	files := filepath.Join(on.dir(), name)
	if err := errors.Join(on.WriteKubeconfig(files+".kubeconfig"), os.RemoveAll(files+".log")); err != nil {
		return err
	}
	cmd := exec.Command(filepath.Join(filepath.Dir(on.Binary), name), append(flags, "--kubeconfig="+files+".kubeconfig")...) // Kill ends it.
	// KWOK would also read the user's own configuration.
	cmd.Env = append(os.Environ(), "KWOK_WORKDIR="+on.dir())
	process, err := StartProcess(cmd, files+".log")
	if err != nil {
		return err
	}
	c.processes = append(c.processes, process)
	go func() { c.lose(process.Failure()) }()
	return nil
}

// Kill ends all of them. They have no state that a graceful exit would save.
func (c *Components) Kill() {
	c.lose(nil)
	for _, process := range c.processes {
		process.Kill()
	}
}

func (a *APIServer) dir() string { return filepath.Dir(a.LogPath) }
