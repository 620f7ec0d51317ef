package leader

import (
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/store/pmi"
	"github.com/muster/muster/internal/wire/proto"
)

// leftBatchTime gathers departures, so that ranks which end together cost each watcher one message.
const leftBatchTime = 2 * time.Millisecond

// attempt is all that a restart throws away.
type attempt struct {
	number   int
	began    time.Time
	key      []byte
	spaces   map[proto.Space]*space
	services *framework.Services
	blocks   []proto.Block

	gone     []proto.Error // in the order of leaving
	told     int           // how many of those the watchers know of
	watchers map[int][]*client

	collectives map[*client]collectiveWait
	watchdog    watchdog
	hintLooks   int
}

type space struct {
	*store.Store
	barrier barrier
}

func newAttempt(number int) *attempt {
	a := &attempt{
		number: number, key: make([]byte, 32), spaces: map[proto.Space]*space{},
		watchers: map[int][]*client{}, collectives: map[*client]collectiveWait{},
	}
	rand.Read(a.key)
	for _, name := range []proto.Space{proto.UserSpace, proto.PMISpace, proto.InitSpace, proto.LinksSpace} {
		a.spaces[name] = &space{Store: store.New(), barrier: barrier{}}
	}
	return a
}

func (a *attempt) close() {
	if a.services != nil {
		a.services.Close()
	}
}

func (l *Leader) planned(plan job.Plan) {
	l.plan = plan
	l.openTimeline()
	l.pool.planned()
	l.locate()
	for _, answer := range l.unplaced {
		answer()
	}
	l.unplaced = nil
}

var errJoinedTwice = errors.New("the ranks are in the MPI world of the launcher that started muster, which cannot " +
	"be joined twice; start one muster for each machine instead of one for each rank, or give srun --mpi=none")

// engineMPI reports whether the ranks keep the MPI world of the engine.
func (l *Leader) engineMPI() bool { return l.seats[0].join.EngineMPI && l.plan.OnePerAgent() }

func (l *Leader) locate() addresses {
	addrs := l.addresses()
	l.attempt.blocks = nil
	for _, share := range l.plan.Shares {
		block := proto.Block{Node: share.Node.Index, Count: share.Count, Host: share.Node.Host}
		if s := l.seats[share.Node.Index]; s != nil {
			block.Addr = addrs.of(s).String()
		}
		l.attempt.blocks = append(l.attempt.blocks, block)
	}
	return addrs
}

func (l *Leader) startAttempt(number int) {
	if number > 0 { // the first keeps what a driver has put in the store already
		l.attempt.close()
		l.attempt = newAttempt(number)
		l.failKeyWaits(proto.Refuse(errors.New("the job has restarted, with an empty store")))
	}
	a, addrs := l.attempt, l.locate()
	a.began = time.Now()
	if l.Spec.Mode == job.Join {
		return
	}
	l.timeline.begin(number)
	if l.Spec.HangTimeout > 0 {
		l.watchForHang(a)
	}
	l.pool.starting()
	if l.engineMPI() && l.Spec.MaxRestarts > 0 {
		l.cannotStart(job.ExitUsage, fmt.Errorf("--max-restarts: %w", errJoinedTwice))
		return
	}

	site := framework.Site{
		Spec: l.Spec, Plan: l.plan, Allowed: addrs.allowed,
		Notice: func(line string) { go l.loop.Post(func() { l.patrol.once(l, line) }) },
	}
	for _, block := range a.blocks {
		site.Addrs = append(site.Addrs, block.Addr)
	}
	if addrs.leader.IsLoopback() {
		site.Host = addrs.leader.String()
	}
	var err error
	if a.services, err = framework.Serve(site); err != nil {
		l.cannotStart(job.ExitInternal, err)
		return
	}

	machines := make([]int, 0, l.plan.Size)
	for _, share := range l.plan.Shares {
		for range share.Count {
			machines = append(machines, share.MachineRank)
		}
	}
	launch := proto.Launch{Worker: l.pool.worker, Attempt: job.Attempt{
		Job: l.Job, Number: number, Size: l.plan.Size, Machines: l.plan.Machines, Leader: addrs.leader.String(),
		Ports: a.services.Ports, Addrs: a.services.Addrs, Mapping: pmi.Mapping(machines), EngineMPI: l.engineMPI(),
	}}
	for i, share := range l.plan.Shares {
		launch.Attempt.Share, launch.Attempt.Addr = share, a.blocks[i].Addr
		l.seats[share.Node.Index].send(launch)
	}
}

func (l *Leader) cannotStart(exitCode int, err error) {
	l.step(job.Fail(exitCode, err.Error()))
	for rank := range l.plan.Size {
		l.step(job.Exited{Exit: job.Exit{Rank: rank, Stopped: true}})
	}
}

// gone releases whoever waits for a rank that has ended.
func (l *Leader) gone(exit job.Exit) {
	a := l.attempt
	l.timeline.exited(exit)
	a.gone = append(a.gone, proto.Departed(exit))
	for _, s := range a.spaces {
		if len(s.barrier) > 0 {
			s.barrier.release(a.gone[0], func(*wait) bool { return true })
			l.step(job.Needed{Rank: exit.Rank})
		}
	}
	if len(a.gone) == a.told+1 {
		l.loop.After(leftBatchTime, a.tellWatchers)
	}
}

func (a *attempt) tellWatchers() {
	left := proto.Left{Ranks: a.gone[a.told:]}
	a.told = len(a.gone)
	for _, watchers := range a.watchers {
		for _, c := range watchers {
			c.reply(0, left)
		}
	}
}
