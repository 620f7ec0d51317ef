// Package world joins package collective to a job: it gets a rank's key and its peers' addresses from the agent,
// passes on the news of ranks and tasks that have ended, and keeps the groups by name. Package muster and the C
// library are its two users.
package world

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/collective"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// World is this process's place among the ranks. It is safe for concurrent use.
type World struct {
	Session    *client.Session
	Rank, Size int

	self     job.Process
	socket   string     // of its agent
	bridge   *bridge    // nil for the world of a role
	bridging sync.Mutex // held while one is made
	all      *Group
	getenv   func(string) string
	progress Throttle
	requests requests
	opening  chan struct{}  // holds a token while the endpoint is being opened
	helpers  sync.WaitGroup // all end with the session
	opened   int64          // how many endpoints this rank has had, counting ours; belongs to the token's holder

	mu        sync.Mutex
	endpoint  *collective.Endpoint // nil until a collective needs it; the next six fields are replayed to it
	task      uint64
	taskOver  bool
	aborts    map[uint64]error
	gone      map[int]proto.Error
	lossOrder []int        // the first is blamed
	dissolved *proto.Error // the cause of a recovery, which ends this world
	named     map[string]*Group
	bridges   []*World // replaced, and never changed
	unasked   func(wire.Frame)
	closed    bool
	firstLoss time.Time // when a call first failed for want of a rank
}

// Find joins the world that this process was started in: a muster job's, or another launcher's. A driver, or a
// process that no launcher started, gets a world of one.
func Find(ctx context.Context) (*World, error) {
	switch rank, inside := client.Inside(); {
	case !inside:
		return Host(ctx, launch.Order{})
	case rank < 0:
		return Host(ctx, launch.Order{Size: 1})
	}
	session, place, err := client.Enclosing(ctx)
	if err != nil {
		return nil, err
	}
	w := &World{getenv: os.Getenv, self: client.Self()}
	return w.start(session, place), nil
}

// Attach joins, as this rank, the job whose agent listens on socket. env stands in for the environment.
func Attach(ctx context.Context, socket string, self job.Process, env map[string]string) (*World, error) {
	// Go's runtime aborts the process if its poller, which the first socket starts, cannot get descriptors.
	if !collective.ReserveDescriptors(4) {
		return nil, fmt.Errorf("opening rank %d for collectives: %w", self.Rank, syscall.EMFILE)
	}
	link, err := client.DialLink(ctx, socket)
	if err != nil {
		return nil, err
	}
	session, place, err := client.Greet(ctx, link, self)
	if err != nil {
		return nil, err
	}
	w := &World{getenv: func(name string) string { return env[name] }, self: self}
	return w.start(session, place), nil
}

// Host runs an agent in this process, and joins the job through it.
func Host(ctx context.Context, order launch.Order) (*World, error) {
	w := &World{getenv: os.Getenv}
	ours, theirs := wire.Pipe()
	w.helpers.Go(func() { launch.Join(ctx, order, theirs) })
	session, place, err := client.Greet(ctx, ours, client.NoRank)
	if err == nil {
		// Otherwise rank 0 could leave, and take the meeting point along, before the last rank has its place.
		if err = (client.Store{Session: session, Space: proto.LinksSpace}).Barrier(ctx); err != nil {
			session.Close()
		}
	}
	if err != nil {
		w.helpers.Wait()
		return nil, err
	}
	return w.start(session, place), nil
}

func (w *World) start(session *client.Session, place proto.Place) *World {
	w.socket, w.self.Role, w.self.Rank = place.Socket, place.Role, place.Rank
	w.follow(session)
	w.takePlace(worldName, place.Rank, place.Size)
	// Later requests queue behind this one, so nothing is gained by waiting for its reply.
	session.Send(wire.Frame{Message: proto.Watch{}, Call: session.Expect(func(wire.Frame) bool { return true })})
	return w
}

// follow has the world take the news that a session brings.
func (w *World) follow(session *client.Session) {
	w.Session, w.opening, w.aborts, w.gone = session, make(chan struct{}, 1), map[uint64]error{}, map[int]proto.Error{}
	session.Handle(w.handleFrame)
}

func (w *World) takePlace(name string, rank, size int) {
	w.Rank, w.Size = rank, size
	w.all = &Group{World: w, Name: name, Rank: rank, Ranks: job.RanksWhere(size, func(int) bool { return true })}
	w.named = map[string]*Group{name: w.all}
	w.helpers.Go(func() {
		<-w.Session.Done()
		if err := w.Session.Err(); !errors.Is(err, client.ErrClosed) {
			lost := sessionLost(err)
			if w.bridge != nil { // the job's verdict names no position in it
				lost.Rank = job.Nobody
			}
			w.loseSession(lost)
		}
	})
}

// sessionLost explains the end of the session. Unless the agent has named a rank, it is no rank's fault.
func sessionLost(err error) proto.Error {
	if reply, _ := errors.AsType[proto.Error](err); reply.Kind == proto.KindRankDied {
		return reply
	}
	return proto.Error{Kind: proto.KindRankDied, Rank: job.Nobody, Message: err.Error()}
}

// All is the group of all ranks.
func (w *World) All() *Group { return w.all }

// Handle names a function that also gets the frames which are no reply, as [client.Session.Handle] does.
func (w *World) Handle(unasked func(wire.Frame)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unasked = unasked
}

func (w *World) handleFrame(f wire.Frame) {
	switch m := f.Message.(type) {
	case proto.Left:
		for _, departure := range m.Ranks {
			w.lose(departure.Rank, departure)
		}
	case proto.TaskOver:
		w.abort(m.Task, errors.New(m.Why))
	case proto.Interrupt:
		w.dissolve(m.Cause)
	case proto.Formed:
		close(w.bridge.formed)
	case proto.Retire:
		w.bridge.retired.Store(true)
	case proto.Reset:
		w.forgetLosses()
	}
	w.mu.Lock()
	unasked := w.unasked
	w.mu.Unlock()
	if unasked != nil {
		unasked(f)
	} else {
		f.Body.Release()
	}
}

func (w *World) loseSession(why proto.Error) {
	for rank := range w.Size {
		if rank == why.Rank || why.Rank == job.Nobody {
			w.lose(rank, why)
		}
	}
}

func (w *World) lose(rank int, departure proto.Error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, known := w.gone[rank]; known {
		return
	}
	w.lossOrder = append(w.lossOrder, rank)
	w.gone[rank] = departure
	if w.endpoint != nil {
		w.endpoint.Fail(rank, departure)
	}
}

func (w *World) abort(task uint64, cause error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.endpoint != nil {
		w.endpoint.Abort(task, cause)
	} else if w.aborts[task] == nil {
		w.aborts[task] = cause
	}
}

// BeginTask says that this rank starts a pool's task. Its calls match only those of the same task, and groups that
// had failed work again.
func (w *World) BeginTask(number uint64) {
	w.abandonRequests()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.task, w.taskOver = number, false
	for _, b := range w.bridges {
		b.bridge.used.Store(false)
	}
	maps.DeleteFunc(w.aborts, func(task uint64, _ error) bool { return task < number })
	if w.endpoint != nil {
		w.endpoint.BeginEpoch(number)
	}
}

// EndTask releases the ranks that still wait for this one in the task.
func (w *World) EndTask() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.taskOver = true
	if w.endpoint != nil {
		w.endpoint.EndEpoch()
	}
}

// Close fails the calls in progress, and frees everything. It may be called again.
func (w *World) Close() {
	w.mu.Lock()
	endpoint := w.endpoint
	w.closed = true
	w.mu.Unlock()
	w.closeBridges(every)
	if endpoint != nil { // first, as what it still has to deliver may need an address from the store
		endpoint.Close()
	}
	w.Session.Close()
	w.abandonRequests()
	w.helpers.Wait()
}
