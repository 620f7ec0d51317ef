package leader

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/c10d"
	"github.com/muster/muster/internal/store/pmi"
	"github.com/muster/muster/internal/wire/proto"
)

// leftBatchTime gathers departures, so that ranks which end together cost each watcher one message.
const leftBatchTime = 2 * time.Millisecond

// attempt is all that a restart of the gang throws away.
type attempt struct {
	view        job.View // it has only the Role until the first attempt begins
	began       time.Time
	key         []byte // for the ranks' links to each other
	blocks      []proto.Block
	leader      netip.Addr    // where the ranks were told to find it, which a recovery must not change
	sample      job.LocalView // one node's, from which a spare learns what it may have to start
	spaces      map[proto.Space]*space
	services    *framework.Services
	timeline    *timeline
	interrupted *proto.Error // why the stores refuse all requests, during a recovery

	gone     []proto.Error  // in the order of leaving
	told     int            // how many of those the watchers know of
	watchers map[*conn]bool // agents

	collectives map[*client]collectiveWait
	failedLast  map[int]bool // by rank: a pool's latest task there has
	watchdog    watchdog
	hintChecks  int
	inspected   bool // after a failure
}

func newAttempt(role string, t *timeline) *attempt {
	a := &attempt{
		view: job.View{Role: role}, key: make([]byte, 32), spaces: newSpaces(), services: &framework.Services{}, timeline: t,
		watchers: map[*conn]bool{}, collectives: map[*client]collectiveWait{}, failedLast: map[int]bool{},
	}
	rand.Read(a.key)
	return a
}

func (a *attempt) close() {
	a.services.Close()
	clear(a.watchers) // or they would take its last departures for the next attempt's
}

// frameworkWaits lists the requests that wait in a framework's store.
func (a *attempt) frameworkWaits() []c10d.Wait {
	if a.services.Store == nil {
		return nil
	}
	return a.services.Store.Waits()
}

// engineMPI reports whether the ranks keep the MPI world of the engine.
func (g *gang) engineMPI() bool {
	return g == g.gangs[0] && len(g.Spec.Gangs()) == 1 && g.agents[0].join.EngineMPI && g.plan.OnePerAgent()
}

func (g *gang) canRestart() error {
	if g.engineMPI() {
		return errors.New("the ranks are in the MPI world of the launcher that started muster, which cannot " +
			"be joined twice; start one muster for each machine instead of one for each rank, or give srun --mpi=none")
	}
	return nil
}

// start pushes a view to the agents that have a part in it.
func (g *gang) start(start job.Start) {
	view := start.View
	if view.Attempt > 0 { // the first keeps what a driver has put in the store already
		g.nextAttempt(start)
	}
	a, addrs := g.attempt, g.addresses()
	if start.InPlace {
		addrs.leader = a.leader
	}
	a.leader = addrs.leader
	g.allowed.Store(&addrs)
	a.view, a.began, a.blocks = view, time.Now(), g.blocks(view.Plan, addrs)
	g.timeline.begin(view.Attempt, start.InPlace)
	g.stepPool(start)
	if !start.InPlace && !g.begin(addrs) {
		return
	}

	hosts := make([]int, 0, view.Size)
	for _, share := range view.Shares {
		for range share.Count {
			hosts = append(hosts, share.HostRank)
		}
	}
	mapping, engineMPI := pmi.Mapping(hosts), g.engineMPI()
	for i, share := range view.Shares {
		local := view.Local(share)
		local.Job, local.Addr, local.Leader = g.Job, a.blocks[i].Addr, addrs.leader.String()
		local.Root = a.blocks[0].Addr
		local.Ports, local.Addrs, local.Mapping, local.EngineMPI = a.services.Ports, a.services.Addrs, mapping, engineMPI
		local.World = g.world
		if g.role.Kind == job.Spawned {
			local.Spawned = &g.role
		}
		if g.pool != nil {
			local.Worker = g.pool.Command()
		}
		g.agents[share.Node.Index].tell(local)
		if i == 0 {
			a.sample = local
		}
	}
	for _, w := range g.unplaced {
		w.answer(g.place(w.client), nil)
	}
	g.unplaced = nil
}

// nextAttempt throws the last one away. Survivors keep the frameworks' ports, which they have read already.
func (g *gang) nextAttempt(start job.Start) {
	last, next := g.attempt, newAttempt(g.role.Name, &g.timeline)
	why := proto.Refuse(errors.New("the job has restarted, with an empty store"))
	if g.Spec.HasRoles() {
		why.Message = "role " + g.role.Name + " has restarted, with an empty store"
	}
	if start.InPlace {
		if start.View.Attempt > last.view.Attempt {
			g.recoveries++
		}
		next.services, next.interrupted, last.services = last.services, cmp.Or(last.interrupted, &why), next.services
		next.services.Interrupt()
		next.leader = last.leader
	}
	g.endBridges()
	last.close()
	g.failKeyWaits(why)
	for w := range last.spaces[proto.PMISpace].keyWaits { // of other MPI worlds
		w.fail(why)
	}
	g.attempt = next
	g.carryKeyWaits(last)
}

// begin prepares for an attempt whose ranks are all new, and reports whether they can start.
func (g *gang) begin(addrs addresses) bool {
	a := g.attempt
	g.beginWorld()
	if failure := g.serveFrameworks(addrs); failure != nil {
		g.step(*failure)
		for _, rank := range a.view.Ranks() {
			g.step(job.Exited{Exit: job.Exit{Process: a.view.Process(rank), Stopped: true}})
		}
		return false
	}
	if g.engineMPI() {
		g.step(job.Obstacle{Role: a.view.Role, Why: job.InMPIWorld})
	} else if a.services.Obstacle != "" {
		g.step(job.Obstacle{Role: a.view.Role, Why: a.services.Obstacle})
	}
	if g.Spec.HangTimeout > 0 {
		g.stalls.watchForHang(a)
	}
	return true
}

// serveFrameworks starts what the frameworks expect on the leader's host.
func (g *gang) serveFrameworks(addrs addresses) *job.Failed {
	if g.role.Kind == job.External {
		return nil
	}
	if err := g.canRestart(); err != nil && g.role.MaxRestarts > 0 {
		return new(job.Fail(job.ExitUsage, fmt.Sprint("--max-restarts: ", err)))
	}
	site := framework.Site{
		Spec: g.Spec, Role: g.role, Plan: g.plan, Allowed: func(addr netip.Addr) bool { return g.allowed.Load().allowed(addr) },
		Notice: func(line string) { go g.loop.Post(func() { g.stalls.sayOnce(line) }) },
	}
	for _, block := range g.attempt.blocks {
		site.Addrs = append(site.Addrs, block.Addr)
	}
	if root := g.agents[g.plan.ShareOf(0).Node.Index]; root != g.agents[0] {
		site.Held = root.join.Held[g.role.Name]
	}
	if addrs.leader.IsLoopback() {
		site.Host = addrs.leader.String()
	}
	services, err := framework.Serve(site)
	if err != nil {
		return new(job.Fail(job.ExitInternal, err.Error()))
	}
	g.attempt.services = services
	return nil
}

// gone releases whoever waits for a rank that has ended.
func (g *gang) gone(exit job.Exit) {
	a := g.attempt
	g.timeline.exited(exit)
	g.breakpoints.exited(exit.Rank)
	g.leaveBridges(exit)
	a.gone = append(a.gone, proto.Departed(exit))
	if len(a.gone) == 1 {
		g.tellAgents(proto.Flush{Role: g.role.Name})
	}
	if a.failBarriers(a.gone[0], func(*wait) bool { return true }) {
		g.step(job.Needed{Process: exit.Process})
	}
	g.mpi.fences.fail(proto.Departed(exit), func(f *fence) bool { return f.has(g, exit.Rank) })
	if len(a.gone) == a.told+1 {
		g.loop.After(leftBatchTime, a.tellWatchers)
	}
}

// finish notes that the gang has succeeded. Its store stays, for the other roles to read.
func (g *gang) finish() {
	g.finished = true
	g.endWorld()
	g.failVisitors()
}

func (a *attempt) watch(agent *conn) {
	a.watchers[agent] = true
	if a.told > 0 {
		agent.tell(proto.Left{Role: a.view.Role, Ranks: a.gone[:a.told]})
	}
}

func (a *attempt) tellWatchers() {
	left := proto.Left{Role: a.view.Role, Ranks: a.gone[a.told:]}
	a.told = len(a.gone)
	for agent := range a.watchers {
		agent.tell(left)
	}
}
