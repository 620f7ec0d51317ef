package agent

import (
	"os"
	"syscall"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// jobEnv adds what every child of the job gets.
func (a *Agent) jobEnv(env []string) []string {
	env = framework.JobEnv(a.Spec, env, a.scratch())
	return environ.With(env, proto.EnvJob+"="+a.Welcome.Job, proto.EnvSocket+"="+a.socket)
}

func (a *Agent) startDriver(epilogue bool) {
	id, command := job.Driver, a.Spec.Driver
	if epilogue {
		id, command = job.Epilogue, a.Spec.Epilogue
	}
	f := a.newFamily(nil)
	c := f.add(id)
	a.driver, f.finishing = f, true
	f.cleared = func() { a.tell(job.Exited{Exit: c.report()}) }

	command.Env = environ.With(framework.DriverEnv(a.Spec, a.jobEnv(a.Env)), command.Env...)
	p := proc.Process{Command: command}
	atTerminal, _ := proc.Terminal()
	if atTerminal { // in our group it may read the terminal, and gets Ctrl-C and Ctrl-Z from it
		p.Group = syscall.Getpgrp()
	}
	f.spawn(c, p, func(files *[]*os.File) error {
		return a.openStreams(c, files, voices{a.Console.Out.Plain(), a.Console.Err.Plain()}, a.logPath("driver.log"), true)
	})
}

// GuestCommand is the hidden command that runs an agent on the orders that it reads from stdin.
const GuestCommand = "agent"

// host starts the agent of a job that runs in this one's places, and makes it a client.
func (a *Agent) host(ticket uint64) {
	f := a.newFamily(nil)
	c := f.add(job.Nobody)
	f.finishing = true
	self, _ := os.Executable()
	command := job.Command{Args: []string{self, GuestCommand}, Env: a.jobEnv(a.Env)}
	f.spawn(c, proc.Process{Command: command}, func(files *[]*os.File) error {
		ours, theirs, err := wire.SocketPair()
		if err != nil {
			return err
		}
		link := wire.NewConn(ours)
		go a.relayClient(link, a.register(link, 0), wire.Frame{Message: proto.Guest{Ticket: ticket}}, nil)
		*files = append(*files, theirs)
		for _, file := range []*os.File{theirs, os.Stderr} {
			if file, err = proc.Dup(file); err != nil {
				return err
			}
			*files = append(*files, file)
		}
		return nil
	})
}
