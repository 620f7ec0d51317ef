package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// gang is this agent's ranks in one attempt. A nil gang has none.
type gang struct {
	*family
	attempt  job.Attempt
	ranks    []*rank
	meter    meter
	oomKills int            // the cgroup's count before any of them was blamed
	driver   *driverConsole // of the latest task
}

// rank is a child that is one of the gang.
type rank struct {
	*child
	gang   *gang
	place  framework.Rank
	voices voices
	mpi    mpiState
	worker
	reported  string      // the tail that the leader has
	suspected atomic.Bool // of lingering after a traceback
}

func (a *Agent) launch(m proto.Launch) {
	g := &gang{attempt: m.Attempt}
	g.family, a.ranks = a.newFamily(g.childEnded), g
	if a.Spec.Mode.Pool() && m.Attempt.Count == m.Attempt.Size {
		// All we do then is pass small frames on, which one thread does sooner than several that wake each other.
		runtime.GOMAXPROCS(1)
	}
	program := g.program(m.Worker)
	g.clientsOwn = !m.Worker.IsZero()
	folder := "attempt-" + strconv.Itoa(m.Attempt.Number)
	scratch := a.logPath(folder)
	if scratch == "" {
		scratch = filepath.Join(a.scratch(), folder)
	}
	several := m.Attempt.Size > 1
	for _, number := range m.Attempt.Ranks() {
		g.ranks = append(g.ranks, &rank{
			child: g.add(number), gang: g,
			place:  framework.Rank{Attempt: m.Attempt, Spec: a.Spec, Rank: number, Scratch: scratch},
			voices: a.rankVoices(a.Console, number, several && a.Console.Out.Terminal(), several),
		})
	}

	cpus, failure := g.prepare(program, scratch)
	if failure != nil {
		a.tell(*failure)
		for _, r := range g.ranks {
			g.heard(proc.Ended{ID: r.Rank, Requested: true})
		}
		return
	}
	threads := max(1, host.CPUs()/max(1, m.Attempt.CPUSize))
	for i, r := range g.ranks {
		p := proc.Process{Command: program}
		if cpus != nil {
			p.CPUs = cpus[m.Attempt.CPUFirst+i]
			threads = min(len(p.CPUs), max(1, (host.CPUs()+m.Attempt.CPUSize-1)/m.Attempt.CPUSize))
		}
		p.Command.Env = environ.WithDefaults(p.Command.Env, "PYTHONUNBUFFERED=1", "OMP_NUM_THREADS="+strconv.Itoa(threads))
		if r.Rank == 0 {
			g.startSidecar(r.place.Sidecar(p.Command), scratch)
		}
		r.start(p, a.logPath(folder, fmt.Sprintf("rank-%d.log", r.Rank)))
	}
	g.oomKills = host.OOMKills()
}

// program is the command of the ranks, with the variables that they all share.
func (g *gang) program(worker job.Command) job.Command {
	a := g.agent
	program, env := a.Spec.Program, a.Env
	if !worker.IsZero() {
		program.Args = worker.Args
	}
	if g.attempt.EngineMPI {
		env = a.EngineEnv
	}
	env = environ.With(environ.With(a.jobEnv(env), program.Env...), worker.Env...)
	program.Env = environ.With(env, proto.EnvSize+"="+strconv.Itoa(g.attempt.Size), proto.EnvAttempt+"="+strconv.Itoa(g.attempt.Number))
	if a.Spec.Mode.Pool() {
		program.Env = environ.With(program.Env, proto.EnvWorker+"=1")
	}
	return program
}

// prepare does what may fail before any rank starts. It returns the CPUs for the ranks, if they are to be bound.
func (g *gang) prepare(program job.Command, scratch string) (cpus [][]int, _ *job.Failed) {
	if len(g.ranks) == 0 {
		return nil, nil
	}
	if program.IsZero() {
		return nil, new(job.Fail(job.ExitUsage, g.agent.Host+" was given no worker command, but the leader was"))
	}
	if failure := framework.CheckMPI(g.attempt, program); failure != nil {
		return nil, failure
	}
	err := os.MkdirAll(scratch, 0o700)
	if policy := g.agent.Spec.Bind; err == nil && policy != "none" {
		cpus, err = host.Bind(policy, g.attempt.CPUSize)
	}
	if err != nil {
		return nil, new(job.Fail(job.ExitInternal, err.Error()))
	}
	return cpus, nil
}

func (r *rank) start(p proc.Process, logPath string) {
	g, a := r.gang, r.gang.agent
	p.Command.Env = environ.With(p.Command.Env, proto.EnvRank+"="+strconv.Itoa(r.Rank))
	p.Command = r.place.Command(p.Command)
	p.Detached = r.Rank == a.Spec.Stdin && proc.IsTerminal(os.Stdin)
	if !a.Spec.Mode.Pool() {
		r.tail.OnCrash = r.crashing
	}
	if !g.attempt.EngineMPI {
		p.Command.Env = environ.With(p.Command.Env, "PMI_RANK="+strconv.Itoa(r.Rank), "PMI_SIZE="+strconv.Itoa(g.attempt.Size))
	}
	if !g.attempt.EngineMPI || a.EnginePMI != nil {
		p.ExtraFile, p.Command.Env = "PMI_FD", environ.Without(p.Command.Env, "PMI_FD")
	}
	g.spawn(r.child, p, func(files *[]*os.File) error {
		if err := a.openStreams(r.child, files, r.voices, logPath, false); err != nil || p.ExtraFile == "" {
			return err
		}
		return r.openPMI(files)
	})
}

func (g *gang) startSidecar(command job.Command, scratch string) {
	if command.IsZero() {
		return
	}
	c := g.add(job.Sidecar)
	g.spawn(c, proc.Process{Command: command}, func(files *[]*os.File) error {
		return g.agent.openStreams(c, files, voices{}, filepath.Join(scratch, "scheduler.log"), false)
	})
}

func (g *gang) rank(number int) *rank {
	if g == nil || !g.attempt.Holds(number) {
		return nil
	}
	return g.ranks[number-g.attempt.First]
}

// signal passes a signal to the ranks. The sidecar gets only those that would end or stop it.
func (g *gang) signal(signal syscall.Signal) {
	switch {
	case g == nil:
	case signal == syscall.SIGUSR1 || signal == syscall.SIGUSR2:
		if len(g.ranks) > 0 {
			g.family.signal(signal, g.attempt.Ranks()...)
		}
	default:
		g.family.signal(signal)
	}
}

func (g *gang) paused() bool {
	if g != nil {
		for _, r := range g.ranks {
			if r.ended.IsZero() && r.paused.IsZero() {
				return false
			}
		}
	}
	return true
}

func (a *Agent) clear(lastWords bool) {
	g := a.ranks
	cleared := job.Cleared{Node: a.Node}
	if g == nil {
		a.tell(cleared)
		return
	}
	g.cleared = func() {
		for _, r := range g.ranks {
			if exit := r.evidence(); lastWords && exit.Tail != r.reported {
				cleared.Exits = append(cleared.Exits, exit)
			}
			r.dropTasks()
		}
		a.ranks = nil
		a.tell(cleared)
	}
	g.finish()
}
