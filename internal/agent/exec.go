package agent

import (
	"os"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// Subcommand is the hidden command that runs an agent on the orders that it reads from stdin.
const Subcommand = "agent"

// startAgent starts the agent of a job that `muster exec` runs in this one's places, and makes it a client.
func (a *Agent) startAgent(ticket uint64) {
	t := a.newTree(nil)
	c := t.add(job.Process{Role: "agent of muster exec", Rank: job.Nobody})
	t.finishing = true
	self, _ := os.Executable()
	command := job.Command{Args: []string{self, Subcommand}, Env: a.jobEnv(a.Env)}
	t.spawn(c, proc.Process{Command: command}, func(files *[]*os.File) error {
		ours, theirs, err := wire.SocketPair()
		if err != nil {
			return err
		}
		go a.serveClient(wire.NewConn(ours), 0, wire.Frame{Message: proto.AgentStarted{Ticket: ticket}})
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
