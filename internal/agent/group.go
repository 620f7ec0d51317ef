package agent

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/framework/hook"
	"github.com/muster/muster/internal/framework/warm"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/pmix"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// group is this agent's processes of one role, from the start of them all to their end. A nil group has none.
type group struct {
	*tree
	role       job.Role
	view       job.LocalView
	parentView job.LocalView // of a spawned gang's parent
	members    []*member
	program    job.Command  // with the variables that all ranks share
	parent     *warm.Parent // nil if the ranks start cold
	pmix       *pmix.World  // nil until a rank speaks PMIx
	cpus       int          // see cpuCount
	meter      meter
	driver     *driverConsole // of the latest task
}

// member is a child that is one of a group.
type member struct {
	*child
	group   *group
	place   framework.Rank // zero unless it is a rank
	writers writers
	mpi     mpiState
	worker
	watcher  *hook.Watcher // of its latest Python that has made a group
	recorded atomic.Pointer[recordedError]
	reported string // the tail that the leader has
}

// apply starts the processes of a view that the leader has pushed.
func (a *Agent) apply(view job.LocalView) {
	a.Log.Debug("view", "node", a.Node, "role", view.Role, "attempt", view.Attempt, "ranks", view.Ranks())
	role := cmp.Or(view.Spawned, a.Spec.Role(view.Role))
	if role.IsGang() {
		a.latest[role.Name] = view.Attempt
		if role.Name == job.GangName {
			a.History.Resize(view.Size)
		}
		a.proxy.SetView(view, role.Kind == job.Workers)
	}
	if role.Kind == job.External {
		return
	}
	if g := a.groups[role.Name]; g != nil {
		g.replace(view)
		return
	}
	g := &group{role: *role, view: view}
	if role.Kind == job.Spawned {
		g.inherit(a.groups[role.Parent])
	}
	g.tree = a.treeFor(role.Name, g.childEnded)
	a.groups[role.Name] = g
	for _, rank := range view.Ranks() {
		g.members = append(g.members, &member{child: g.add(view.Process(rank)), group: g})
	}
	switch role.Kind {
	case job.Driver:
		g.startDriver(g.members[0])
	case job.Sidecar:
		g.startSidecar(g.members[0], a.groups[role.Serves])
	default:
		g.startRanks(g.members)
	}
}

// replace starts the processes that are new in a view, in place of ones that have ended. The others stay.
func (g *group) replace(view job.LocalView) {
	a := g.agent
	reset := view.Attempt > g.view.Attempt
	g.view = view
	var fresh []*member
	for i, old := range g.members {
		if p := view.Process(old.Rank); p != old.Process {
			if g.keeper != nil && old.PID != 0 {
				g.keeper.KillOrphans(old.PID, proto.EnvRank+"="+strconv.Itoa(old.Rank))
			}
			a.fileWork.Go(old.closeOutput)
			old.dropTasks()
			g.members[i] = &member{child: g.add(p), group: g}
			fresh = append(fresh, g.members[i])
		} else if old.client != nil && reset {
			old.client.link.Send(wire.Frame{Message: proto.Reset{Attempt: view.Attempt}})
		}
	}
	g.driver = nil // it knows the old members
	g.startRanks(fresh)
}

// jobEnv adds what every child of the job gets.
func (a *Agent) jobEnv(env []string) []string {
	env = framework.JobEnv(a.Spec, env, a.scratch())
	return environ.With(env, proto.EnvJob+"="+a.Welcome.Job, proto.EnvSocket+"="+a.socket)
}

func (g *group) startDriver(m *member) {
	a := g.agent
	p := proc.Process{Command: g.role.Command}
	p.Command.Env = environ.With(framework.DriverEnv(a.Spec, a.jobEnv(a.Env)), p.Command.Env...)
	if a.Spec.Warm {
		p.Command.Env = environ.With(p.Command.Env, proto.EnvWarm+"=1")
	}
	if atTerminal, _ := proc.Terminal(); atTerminal { // in our group it may read the terminal, and gets Ctrl-C and Ctrl-Z from it
		p.Group = syscall.Getpgrp()
	}
	g.spawn(m.child, p, func(files *[]*os.File) error {
		return a.openStreams(m.child, files, writers{a.Console.Out.Plain(), a.Console.Err.Plain()}, a.logPath(g.role.Name+".log"), true)
	})
}

func (g *group) startSidecar(m *member, gang *group) {
	if gang == nil { // the leader could not start it
		g.cancel(0)
		return
	}
	first, program := gang.members[0].place, gang.program
	program.Env = hook.Without(program.Env)
	g.spawn(m.child, proc.Process{Command: first.Sidecar(withDefaults(program, gang.threads()))}, func(files *[]*os.File) error {
		return g.agent.openStreams(m.child, files, writers{}, filepath.Join(first.Scratch, g.role.Name+".log"), false)
	})
}

func attemptFolder(role string, attempt int) string {
	return filepath.Join(job.Shown(role), "attempt-"+strconv.Itoa(attempt))
}

func (g *group) placeOf(rank int, scratch string) framework.Rank {
	return framework.Rank{LocalView: g.view, Spec: g.agent.Spec, Gang: g.role, Rank: rank, Scratch: scratch}
}

func (g *group) startRanks(members []*member) {
	a := g.agent
	if g.role.Kind == job.Workers && g.view.Count == g.view.Size && len(a.Spec.Gangs()) == 1 {
		// All we do then is pass small frames on, which one thread does sooner than several that wake each other.
		runtime.GOMAXPROCS(1)
	}
	g.program, g.clientNamed = g.rankProgram(), !g.view.Worker.IsZero() || g.role.Kind == job.Spawned
	folder := attemptFolder(g.role.Name, g.view.Attempt)
	scratch := a.logPath(folder)
	if scratch == "" {
		scratch = filepath.Join(a.scratch(), "ranks", folder)
	}
	several := g.view.Size > 1 || job.Shown(g.role.Name) != ""
	for _, m := range members {
		m.place = g.placeOf(m.Rank, scratch)
		m.mpi.inside = g.role.Kind == job.Spawned // its parents wait for it from the start
		m.writers = m.writersAt(a.Console, several && a.Console.Out.Terminal(), several)
	}
	if len(members) == 0 {
		return
	}
	view, program, place := g.view, g.program, members[0].place
	a.fileWork.Go(func() {
		cpus, failure := g.prepare(view, &program, scratch)
		parent := a.prepareWarm(place, program)
		a.loop.Post(func() {
			g.useParent(parent)
			if failure != nil && g.running > 0 {
				a.tell(*failure)
				g.cancel(0)
			}
			g.spawnRanks(members, program, cpus)
		})
	})
}

// rankProgram is the command of the ranks, with the variables that they all share.
func (g *group) rankProgram() job.Command {
	a, worker := g.agent, g.view.Worker
	program, env := g.role.Command, a.Env
	if !worker.IsZero() {
		program.Args = worker.Args
	}
	if g.view.EngineMPI {
		env = a.EngineEnv
	} else {
		env = g.mpiEnv(env)
	}
	env = a.hookEnv(environ.With(environ.With(a.jobEnv(env), program.Env...), worker.Env...))
	env = environ.Without(env, proto.EnvWarmImports)
	program.Env = environ.With(env, proto.EnvRole+"="+g.role.Name,
		proto.EnvSize+"="+strconv.Itoa(g.view.Size), proto.EnvAttempt+"="+strconv.Itoa(g.view.Attempt))
	if g.role.Kind == job.Workers {
		program.Env = environ.With(program.Env, proto.EnvWorker+"=1")
	}
	return program
}

// prepare does, off the loop, what may fail or block before any rank starts. It gives the program its GPUs, and
// returns the CPUs for the share's ranks, if they are to be bound.
func (g *group) prepare(view job.LocalView, program *job.Command, scratch string) (cpus [][]int, _ *job.Failed) {
	a := g.agent
	if program.IsZero() {
		return nil, new(job.Fail(job.ExitUsage, a.Host+" was given no worker command, but the leader was"))
	}
	a.writeHook()
	err := os.MkdirAll(scratch, 0o700)
	if err == nil && g.role.Kind == job.Spawned {
		cpus, err = a.shareSlice(g.parentView, view.Count, program)
	} else if err == nil {
		cpus, err = a.takeSlice(view, program)
	}
	if err != nil {
		return nil, new(job.Fail(job.ExitInternal, err.Error()))
	}
	return cpus, nil
}

// cpuCount is read once for a group, since finding the cgroup's quota means reading every mount.
func (g *group) cpuCount() int {
	if g.cpus == 0 {
		g.cpus = host.CPUs()
	}
	return g.cpus
}

// threads is a rank's share of the CPUs.
func (g *group) threads() int { return max(1, g.cpuCount()/max(1, g.view.CPUSize)) }

func withDefaults(program job.Command, threads int) job.Command {
	program.Env = environ.WithDefaults(program.Env, "PYTHONUNBUFFERED=1", "OMP_NUM_THREADS="+strconv.Itoa(threads))
	return program
}

func (g *group) spawnRanks(members []*member, program job.Command, cpus [][]int) {
	if g.running == 0 { // they were stopped meanwhile
		return
	}
	threads := g.threads()
	for _, m := range members {
		var p proc.Process
		if cpus != nil {
			p.CPUs = cpus[m.Rank-g.view.First]
			threads = min(len(p.CPUs), max(1, (g.cpuCount()+g.view.CPUSize-1)/g.view.CPUSize))
		}
		p.Command = withDefaults(g.appOf(m.Rank, program), threads)
		m.spawnRank(p)
	}
	g.agent.oomKills = host.OOMKills()
}

// rankCommand adds to the gang's program what is one rank's own.
func rankCommand(place framework.Rank, program job.Command) job.Command {
	rank := strconv.Itoa(place.Rank)
	program.Env = environ.With(program.Env, proto.EnvRank+"="+rank)
	program = place.Command(program)
	if !place.EngineMPI {
		mpi := append(pmix.RankVariables(place.Job, place.World, place.Rank), "PMI_RANK="+rank, "PMI_SIZE="+strconv.Itoa(place.Size))
		program.Env = environ.With(program.Env, mpi...)
	}
	return program
}

func (m *member) spawnRank(p proc.Process) {
	g, a, rank := m.group, m.group.agent, strconv.Itoa(m.Rank)
	p.Command = rankCommand(m.place, p.Command)
	p.Detached = a.readsStdin(m.child) && proc.IsTerminal(os.Stdin)
	if g.role.Kind != job.Workers { // whose tasks may print tracebacks at will
		raised := job.Raised{Process: m.Process}
		m.tail.OnCrash = func() { a.tell(raised) }
	}
	if !g.view.EngineMPI || a.EnginePMI != nil {
		p.ExtraFile, p.Command.Env = "PMI_FD", environ.Without(p.Command.Env, "PMI_FD")
	}
	if g.parent != nil {
		p.ForkServer = new(g.parent.Command(p.Command))
	}
	g.spawn(m.child, p, func(files *[]*os.File) error {
		log := a.logPath(attemptFolder(g.role.Name, g.view.Attempt), "rank-"+rank+".log")
		if err := a.openStreams(m.child, files, m.writers, log, false); err != nil || p.ExtraFile == "" {
			return err
		}
		return m.openPMI(files)
	})
}

func (g *group) member(rank int) *member {
	if g == nil || !g.view.Holds(rank) {
		return nil
	}
	return g.members[rank-g.view.First]
}

// memberOf returns the process that a client says it belongs to, if that is one of our ranks.
func (a *Agent) memberOf(c *localClient) *member {
	hello := c.hello.Load()
	if hello == nil || hello.Rank == job.Nobody {
		return nil
	}
	if g := a.groups[hello.Gang()]; g != nil && g.view.Has(hello.Rank, hello.Attempt) {
		return g.member(hello.Rank)
	}
	return nil
}

// pass passes on a signal of the leader's.
func (g *group) pass(order job.Signal) {
	if g == nil {
		return
	}
	if order.Ranks == nil {
		g.stop(order.Signal, order.Grace)
	} else if ours := slices.DeleteFunc(slices.Clone(order.Ranks), func(rank int) bool { return !g.view.Holds(rank) }); len(ours) > 0 {
		g.signal(order.Signal, ours...)
	}
}

func (a *Agent) clear(order job.Clear) {
	g, cleared := a.groups[order.Role], job.Cleared{Role: order.Role, Node: a.Node}
	if g == nil {
		a.tell(cleared)
		return
	}
	if order.LastWords {
		g.drained = func() {
			for _, m := range g.members {
				m.readRecordedError()
			}
		}
	}
	g.cleared = func() {
		for _, m := range g.members {
			if exit := m.exit(); order.LastWords && exit.Tail != m.reported {
				cleared.Exits = append(cleared.Exits, exit)
			}
			m.dropTasks()
		}
		delete(a.groups, order.Role)
		if g.role.Kind == job.Spawned {
			g.forget()
		}
		a.tell(cleared)
	}
	g.finish()
}
