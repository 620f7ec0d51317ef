package muster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Pool is a gang of warm workers, each a copy of this program, that keep their state between tasks. It is safe for
// concurrent use. What a task prints appears, labelled, on this process's stdout and stderr.
//
// When a worker dies, the calls that need it fail with a [RankDiedError] until [Pool.Repair] or [Pool.Restart].
type Pool struct {
	*driver
	ranks  []int // on which tasks run
	worker job.Command
	role   string
	exited chan struct{} // closed when the pool's own agent has; nil for an attached pool
}

// PoolOption chooses a pool, or changes how its workers are started. The zero value changes nothing.
type PoolOption struct {
	env  []string
	role string
}

// WithEnv gives new workers these variables, each KEY=VALUE. Workers that are warm already get them on a restart.
func WithEnv(variables ...string) PoolOption { return PoolOption{env: slices.Clone(variables)} }

// WithRole chooses among the pools of a job that has roles. [NewPool] then attaches from a rank of another role too.
func WithRole(name string) PoolOption { return PoolOption{role: name} }

// NewPool starts size workers on this machine, which end when the pool is closed or this process does. It needs no
// muster binary. In the driver of `muster drive` it attaches to the job's pool instead, where a size of 0 accepts any.
func NewPool(ctx context.Context, size int, options ...PoolOption) (*Pool, error) {
	p, err := preparePool(options)
	if err != nil {
		return nil, err
	}
	var session *client.Session
	if rank, inside := client.Inside(); inside && rank < 0 || p.role != "" {
		session, _, err = client.EnclosingAs(ctx, job.Process{Role: p.role, Rank: job.Nobody})
	} else {
		session, err = p.startAgent(ctx, size)
	}
	if err != nil {
		return nil, publicError(err)
	}
	return p.open(ctx, session, size)
}

// Attach opens the pool of a live job, such as `muster serve` starts, by its name or id. An empty name
// stands for the enclosing job, else for this user's only one.
func Attach(ctx context.Context, name string, options ...PoolOption) (*Pool, error) {
	p, err := preparePool(options)
	if err != nil {
		return nil, err
	}
	found, err := client.Find(ctx, name)
	if err != nil {
		return nil, err
	}
	session, err := found.OpenRole(ctx, p.role)
	if err != nil {
		return nil, publicError(err)
	}
	return p.open(ctx, session, 0)
}

func preparePool(options []PoolOption) (*Pool, error) {
	if !mainCalled.Load() {
		return nil, errors.New("muster.Main must be called first in main, since the workers are copies of this program")
	}
	self, err := os.Executable()
	p := &Pool{worker: job.Command{Args: []string{self}}}
	for _, option := range options {
		for _, variable := range option.env {
			if strings.Index(variable, "=") < 1 || strings.ContainsRune(variable, 0) {
				return nil, fmt.Errorf("muster.WithEnv: %q is not KEY=VALUE", variable)
			}
		}
		p.worker.Env, p.role = append(p.worker.Env, option.env...), cmp.Or(option.role, p.role)
	}
	return p, err
}

func (p *Pool) startAgent(ctx context.Context, size int) (*client.Session, error) {
	if size < 1 || size > job.MaxRanksPerNode {
		return nil, fmt.Errorf("a pool has 1 to %d workers, not %d", job.MaxRanksPerNode, size)
	}
	ours, theirs, err := wire.SocketPair()
	if err != nil {
		return nil, err
	}
	order, _ := json.Marshal(launch.Order{Ranks: size})
	agent := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{launch.OwnedName, string(order)},
		Stdin: theirs, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true}, // Ctrl-C is for the driver
	}
	err = agent.Start()
	theirs.Close()
	if err != nil {
		ours.Close()
		return nil, fmt.Errorf("starting the pool's agent, which needs Linux: %w", err)
	}
	p.exited = make(chan struct{})
	go func() { defer close(p.exited); agent.Wait() }()
	session, _, err := client.Greet(ctx, wire.NewConn(ours), client.NoRank)
	if err != nil {
		<-p.exited
	}
	return session, err
}

func (p *Pool) open(ctx context.Context, session *client.Session, size int) (*Pool, error) {
	p.driver = newDriver(session)
	opened, err := client.Ask[proto.Pool](ctx, session, proto.Open{Worker: p.worker, Runtime: buildName(), Size: size})
	if err != nil {
		p.Abort()
		return nil, publicError(err)
	}
	p.ranks = job.RanksWhere(opened.Size, func(int) bool { return true })
	return p, nil
}

// Size is the number of ranks that tasks run on.
func (p *Pool) Size() int { return len(p.ranks) }

// On returns a view of the same pool whose tasks run on these ranks only. Results stay in rank order. Repair,
// Restart, Close and Abort on a view act on the whole pool.
func (p *Pool) On(ranks ...int) *Pool {
	view := *p
	view.ranks = append([]int{}, slices.Compact(slices.Sorted(slices.Values(ranks)))...)
	return &view
}

// Repair replaces the workers that are dead or stuck, and returns their ranks. The others keep their state. If any is
// replaced, the store is emptied, and groups other than the world must be made again. It waits for the running tasks.
func (p *Pool) Repair(ctx context.Context) (replaced []int, err error) {
	opened, err := client.Ask[proto.Pool](ctx, p.session, proto.Open{Worker: p.worker, Runtime: buildName(), Repair: true})
	return opened.Replaced, publicError(err)
}

// Restart replaces the workers with fresh ones, however stuck they are. Unfinished tasks fail, and all state is lost.
func (p *Pool) Restart(ctx context.Context) error {
	_, err := p.session.Call(ctx, proto.Open{Worker: p.worker, Runtime: buildName(), Restart: true}, nil)
	return publicError(err)
}

// Close waits for this driver's tasks, but cancels its streams. It then ends the workers of a pool that NewPool
// started, and only detaches from any other. It may be called again.
func (p *Pool) Close() error {
	p.drain()
	p.leave(proto.Stop{})
	return nil
}

// Abort is Close without waiting: a pool's own workers are killed, and on an attached pool this driver's tasks are
// cancelled.
func (p *Pool) Abort() {
	if p.exited == nil {
		for _, c := range p.close(ErrClosed) {
			p.cancel(c)
		}
	}
	p.leave(proto.Stop{Now: true})
}

func (p *Pool) leave(stop proto.Stop) {
	p.close(ErrClosed)
	if p.exited != nil {
		p.session.Send(wire.Frame{Message: stop})
		<-p.exited
	}
	p.session.Close()
}
