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
	view        job.View // its Size is 0 until the first attempt begins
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
	watchdog    watchdog
	hintChecks  int
	inspected   bool // after a failure
}

func newAttempt(t *timeline) *attempt {
	a := &attempt{
		key: make([]byte, 32), spaces: newSpaces(), services: &framework.Services{}, timeline: t,
		watchers: map[*conn]bool{}, collectives: map[*client]collectiveWait{},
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
func (l *Leader) engineMPI() bool { return l.agents[0].join.EngineMPI && l.plan.OnePerAgent() }

func (l *Leader) canRestart() error {
	if l.engineMPI() {
		return errors.New("the ranks are in the MPI world of the launcher that started muster, which cannot " +
			"be joined twice; start one muster for each machine instead of one for each rank, or give srun --mpi=none")
	}
	return nil
}

// start pushes a view to the agents that have a part in it.
func (l *Leader) start(start job.Start) {
	view := start.View
	if !l.Spec.Role(view.Role).IsGang() {
		l.agents[0].tell(view.Local(view.Shares[0]))
		return
	}
	if view.Attempt > 0 { // the first keeps what a driver has put in the store already
		l.nextAttempt(start)
	}
	a, addrs := l.attempt, l.addresses()
	if start.InPlace {
		addrs.leader = a.leader
	}
	a.leader = addrs.leader
	l.allowed.Store(&addrs)
	a.view, a.began, a.blocks = view, time.Now(), l.blocks(addrs)
	l.timeline.begin(view.Attempt, start.InPlace)
	l.stepPool(start)
	if !start.InPlace && !l.begin(addrs) {
		return
	}

	hosts := make([]int, 0, view.Size)
	for _, share := range view.Shares {
		for range share.Count {
			hosts = append(hosts, share.HostRank)
		}
	}
	mapping, engineMPI := pmi.Mapping(hosts), l.engineMPI()
	for i, share := range view.Shares {
		local := view.Local(share)
		local.Job, local.Addr, local.Leader = l.Job, a.blocks[i].Addr, addrs.leader.String()
		local.Ports, local.Addrs, local.Mapping, local.EngineMPI = a.services.Ports, a.services.Addrs, mapping, engineMPI
		if l.pool != nil {
			local.Worker = l.pool.Command()
		}
		l.agents[share.Node.Index].tell(local)
		if i == 0 {
			a.sample = local
		}
	}
	for _, w := range l.unplaced {
		w.answer(l.place(w.client), nil)
	}
	l.unplaced = nil
}

// nextAttempt throws the last one away. Survivors keep the frameworks' ports, which they have read already.
func (l *Leader) nextAttempt(start job.Start) {
	last, next := l.attempt, newAttempt(&l.timeline)
	why := proto.Refuse(errors.New("the job has restarted, with an empty store"))
	if start.InPlace {
		if start.View.Attempt > last.view.Attempt {
			l.recoveries++
		}
		next.services, next.interrupted, last.services = last.services, cmp.Or(last.interrupted, &why), next.services
		next.services.Interrupt()
		next.leader = last.leader
	}
	last.close()
	last.failKeyWaits(why)
	l.attempt = next
}

// begin prepares for an attempt whose ranks are all new, and reports whether they can start.
func (l *Leader) begin(addrs addresses) bool {
	a := l.attempt
	if failure := l.serveFrameworks(addrs); failure != nil {
		l.step(*failure)
		for _, rank := range a.view.Ranks() {
			l.step(job.Exited{Exit: job.Exit{Process: a.view.Process(rank), Stopped: true}})
		}
		return false
	}
	if l.engineMPI() {
		l.step(job.Obstacle{Role: a.view.Role, Why: job.InMPIWorld})
	} else if a.services.Obstacle != "" {
		l.step(job.Obstacle{Role: a.view.Role, Why: a.services.Obstacle})
	}
	if l.Spec.HangTimeout > 0 {
		l.stalls.watchForHang(a)
	}
	return true
}

// serveFrameworks starts what the frameworks expect on the leader's host.
func (l *Leader) serveFrameworks(addrs addresses) *job.Failed {
	gang := l.Spec.Gang()
	if gang.Kind == job.External {
		return nil
	}
	if err := l.canRestart(); err != nil && gang.MaxRestarts > 0 {
		return new(job.Fail(job.ExitUsage, fmt.Sprint("--max-restarts: ", err)))
	}
	site := framework.Site{
		Spec: l.Spec, Plan: l.plan, Allowed: func(addr netip.Addr) bool { return l.allowed.Load().allowed(addr) },
		Notice: func(line string) { go l.loop.Post(func() { l.stalls.sayOnce(line) }) },
	}
	for _, block := range l.attempt.blocks {
		site.Addrs = append(site.Addrs, block.Addr)
	}
	if addrs.leader.IsLoopback() {
		site.Host = addrs.leader.String()
	}
	services, err := framework.Serve(site)
	if err != nil {
		return new(job.Fail(job.ExitInternal, err.Error()))
	}
	l.attempt.services = services
	return nil
}

// gone releases whoever waits for a rank that has ended.
func (l *Leader) gone(exit job.Exit) {
	a := l.attempt
	l.timeline.exited(exit)
	a.gone = append(a.gone, proto.Departed(exit))
	if len(a.gone) == 1 {
		l.broadcast(proto.Flush{})
	}
	if a.failBarriers(a.gone[0], func(*wait) bool { return true }) {
		l.step(job.Needed{Process: exit.Process})
	}
	if len(a.gone) == a.told+1 {
		l.loop.After(leftBatchTime, a.tellWatchers)
	}
}

func (a *attempt) watch(agent *conn) {
	a.watchers[agent] = true
	if a.told > 0 {
		agent.tell(proto.Left{Ranks: a.gone[:a.told]})
	}
}

func (a *attempt) tellWatchers() {
	left := proto.Left{Ranks: a.gone[a.told:]}
	a.told = len(a.gone)
	for agent := range a.watchers {
		agent.tell(left)
	}
}
