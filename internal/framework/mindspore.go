package framework

import (
	"path/filepath"
	"strings"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
)

const (
	mindSporePort = "mindspore" // the scheduler's

	// schedulerScript returns when the last worker has left.
	schedulerScript = "import mindspore.communication; mindspore.communication.init()"
)

// MindSpore is the framework's name in job.Spec.
const MindSpore = "mindspore"

var mindSpore = framework{
	name: MindSpore, optional: true,
	prepare: func(spec *job.Spec, _ []string, _ bool) error {
		for _, gang := range spec.Gangs() {
			name := strings.TrimPrefix(job.Shown(gang.Name)+".scheduler", ".")
			spec.Roles = append(spec.Roles, job.Role{Name: name, Kind: job.Sidecar, Serves: gang.Name})
		}
		return nil
	},
	serve:    func(s *Services) error { return s.hold(mindSporePort, 0) },
	command:  withEnv(Rank.mindSporeEnv),
	sidecar:  Rank.scheduler,
	rootPort: always(mindSporePort),
}

func (r Rank) mindSporeEnv(env []string) []string {
	env = environ.With(r.clusterEnv(env), "MS_ROLE=MS_WORKER", number("MS_NODE_ID", r.Rank))
	return environ.WithDefaults(env, "MS_WORKER_IP="+r.Addr)
}

// clusterEnv sets what the workers and the scheduler have in common.
func (r Rank) clusterEnv(env []string) []string {
	return environ.With(env,
		"MS_SCHED_HOST="+r.Root, number("MS_SCHED_PORT", r.Ports[mindSporePort]), number("MS_WORKER_NUM", r.Size),
		number("RANK_ID", r.Rank), number("RANK_SIZE", r.Size), number("DEVICE_ID", r.Local()),
	)
}

// scheduler needs a Python that has MindSpore. Where the program hides which that is, as a shell script does, the
// program itself runs once more, as under msrun: in this role it gets no further than MindSpore's init.
func (r Rank) scheduler(program job.Command) job.Command {
	switch name := filepath.Base(program.Args[0]); {
	case strings.TrimRight(name, "0123456789.") == "python":
		program.Args = []string{program.Args[0], "-c", schedulerScript}
	case r.Gang.Kind == job.Workers: // a worker never calls init by itself
		program.Args = []string{"python3", "-c", schedulerScript}
	}
	env := environ.Without(engine.WithoutLaunch(program.Env), "MS_NODE_ID") // it must not pass for rank 0
	env = environ.With(r.clusterEnv(env), "MS_ROLE=MS_SCHED")
	// It waits without limit: a pool's workers may not need MindSpore for hours.
	program.Env = environ.WithDefaults(env, "MS_TOPO_TIMEOUT=-1")
	return program
}
