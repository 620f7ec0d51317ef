// Package ssh is the engine that muster brings itself. A launcher at the user's terminal starts one agent on
// each host, over ssh or beside the agents of a live job, and stays in touch through the agent's stdin and stdout:
// the description, the secret, signals and input go down; output and the verdict come back. The agents form a job
// among themselves as under any other engine, so no host needs a route to the launcher.
//
// supervisor.go has the launcher's decisions, launcher.go its I/O, and agent.go the other end. login.go and exec.go
// are the two routes to a host.
package ssh

import (
	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// Besides these, the launcher sends job.Signalled and job.Failed, and answers each proto.Output with proto.OK.
type (
	// brief is the launcher's first message, with the secret as its body. It and concluded keep their names in every
	// version, so that a host with another version of muster can say so.
	brief struct {
		Version int
		Spec    job.Spec
		Setting job.Command // the folder, and the variables to add
		Traits  output.Traits
	}
	// leaderAt comes up from node 0, and goes down to the others.
	leaderAt struct{ Addrs []string }
	// wantInput asks for the next bytes of the user's stdin; input has them as its body, and none at the end.
	wantInput struct{}
	input     struct{}
	// lease says that the launcher is still there. It comes several times in each node timeout.
	lease struct{}
	// concluded is an agent's last message.
	concluded struct {
		Job     string
		Verdict job.Verdict
	}
)

func init() { wire.Register(brief{}, leaderAt{}, wantInput{}, input{}, lease{}, concluded{}) }

// renewals is how many leases go out in a node timeout.
const renewals = 10

// greeting is the line with which an agent shows, amid whatever a login shell prints, where its frames begin.
const greeting = "muster agent: frames follow\n"
