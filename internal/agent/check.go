package agent

import (
	"os"
	"syscall"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
)

// check runs the user's check of this host, and tells the leader how it ended, once nothing of it is left.
func (a *Agent) check(order job.Check) {
	t := a.newTree(nil)
	c := t.add(job.Process{Role: "check", Rank: job.Nobody})
	timeout := a.loop.After(a.Spec.StartTimeout, func() { t.signal(syscall.SIGKILL) })
	t.finishing = true
	t.cleared = func() {
		timeout.Stop()
		exit := c.Exit
		exit.Tail, _ = c.tail.Read()
		a.tell(job.Checked{Node: a.Node, Exit: exit})
	}
	// All that it prints is its last words.
	command := job.Command{Args: []string{"/bin/sh", "-c", "exec >&2\n" + order.Command}, Env: a.jobEnv(a.Env)}
	t.spawn(c, proc.Process{Command: command}, func(files *[]*os.File) error {
		return a.openStreams(c, files, writers{}, a.logPath("check-"+a.Host+".log"), false)
	})
}
