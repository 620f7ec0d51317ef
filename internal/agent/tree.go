package agent

import (
	"os"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
)

const (
	// pauseTime is how long a child may be stopped before the user is told.
	pauseTime = 2 * time.Second
	// A child's output may still be passing through a filter of its own, such as tee, when it ends. What holds its
	// pipes gets filterQuiet after the last that it wrote, and filterTime in all, since it may as well be a daemon.
	filterQuiet, filterTime = 500 * time.Millisecond, 5 * time.Second
)

// tree is the children under one keeper, with all that they start. They are cleared away together.
type tree struct {
	agent       *Agent
	keeper      *proc.Keeper // nil if it could not be started, and once it is done
	children    map[int]*child
	running     int
	clientNamed bool      // a pool's client, or a rank that spawns, named their command
	killAt      time.Time // when their grace ends, once they have been told to end

	ended   func(*child) // may be nil
	drained func()       // all are gone and their output is written; runs off the loop; may be nil
	cleared func()       // follows that, on the loop; may be nil

	// warmRole is set if the keeper has that role's warm parent. It then outlives the tree, and goes to the next,
	// which is empty until the role has another attempt.
	warmRole string
	next     *tree

	finishing, keeperAsked, draining bool
}

// child is a process that the agent starts.
type child struct {
	job.Exit // as far as it is known
	spawned  bool
	started  time.Time
	ended    time.Time
	paused   time.Time

	stdout, stderr *output.Stream // nil where it writes to the terminal itself
	tail           output.Tail
	activity       output.Activity // on either stream
	printed        output.Activity // on stdout
	log            *output.Log
}

func (a *Agent) newTree(ended func(*child)) *tree {
	t := &tree{agent: a, keeper: a.Keeper, children: map[int]*child{}, ended: ended}
	a.trees[t], a.Keeper = true, nil
	if t.keeper == nil {
		var err error
		if t.keeper, err = proc.NewKeeper(); err != nil {
			a.fail(err)
			return t
		}
		t.keeper.SetCleanupList(a.Files)
		a.retain(nil)
	}
	keeper := t.keeper
	a.keepers.Go(func() { keeper.Follow(func(report any) { a.loop.Post(func() { t.latest().handle(report) }) }) })
	return t
}

// treeFor returns a tree for a role's next attempt.
func (a *Agent) treeFor(role string, ended func(*child)) *tree {
	for t := range a.trees {
		if t.warmRole == role && len(t.children) == 0 && t.keeper != nil && !t.finishing {
			t.ended = ended
			return t
		}
	}
	return a.newTree(ended)
}

// latest is the tree that has this one's keeper now.
func (t *tree) latest() *tree {
	if t.next == nil {
		return t
	}
	t.next = t.next.latest()
	return t.next
}

func (t *tree) keeperSwept() {
	a := t.agent
	t.next = &tree{agent: a, keeper: t.keeper, children: map[int]*child{}, warmRole: t.warmRole}
	a.trees[t.next] = true
	if a.verdict != nil {
		t.next.finish()
	}
	t.keeperLeft()
}

func (a *Agent) hasKeeper() bool {
	for t := range a.trees {
		if t.keeper != nil {
			return true
		}
	}
	return false
}

// retain keeps on a keeper whose tree is gone, in place of any other, so that between attempts and after the last
// there is still one to remove the agent's files if it is killed.
func (a *Agent) retain(keeper *proc.Keeper) {
	if a.retained != nil {
		a.retained.ClearCleanupList()
	}
	a.retained = keeper
}

func (t *tree) add(p job.Process) *child {
	c := &child{Exit: job.Exit{Process: p}, started: time.Now()}
	t.children[p.Rank] = c
	t.running++
	return c
}

// spawn starts a child with the files that open returns. A child that cannot start ends at once.
func (t *tree) spawn(c *child, p proc.Process, open func(*[]*os.File) error) {
	if !c.ended.IsZero() { // it was stopped before it could begin
		return
	}
	var files []*os.File
	err := open(&files)
	if err == nil && t.keeper != nil {
		p.ID, c.spawned = c.Rank, true
		t.keeper.Spawn(p, files...)
		return
	}
	for _, file := range files {
		file.Close()
	}
	if err != nil {
		t.agent.fail(err)
	}
	t.handle(proc.Ended{ID: c.Rank, Requested: true})
}

// cancel ends the children that have not been started.
func (t *tree) cancel(signal syscall.Signal) {
	for id, c := range t.children {
		if !c.spawned && c.ended.IsZero() {
			t.handle(proc.Ended{ID: id, Signal: signal, Requested: true})
		}
	}
}

// handle takes a report of the keeper's.
func (t *tree) handle(report any) {
	a := t.agent
	switch r := report.(type) {
	case proc.Started:
		c := t.children[r.ID]
		c.PID = r.PID
		a.Log.Debug("started", "node", a.Node, "process", c.Process, "pid", c.PID)
		if r.Failure != nil && t.clientNamed { // it breaks the pool, as any worker that does not start, and not the job
			c.tail.Write([]byte(r.Failure.Message + "\n"))
			t.handle(proc.Ended{ID: r.ID, Code: r.Failure.ExitCode})
		} else if r.Failure != nil {
			a.tell(*r.Failure)
			t.handle(proc.Ended{ID: r.ID, Code: r.Failure.ExitCode, Requested: true})
		}
	case proc.Paused:
		t.pauseChanged(t.children[r.ID], r.Signal)
	case proc.Ended:
		c := t.children[r.ID]
		c.ended, c.paused = time.Now(), time.Time{}
		c.Code, c.Signal, c.Stopped, c.Ran = r.Code, r.Signal, c.Stopped || r.Requested, c.ended.Sub(c.started)
		t.running--
		a.Log.Debug("ended", "node", a.Node, "exit", c.Exit)
		if t.ended != nil {
			t.ended(c)
		}
		if t.finishing {
			t.finishWhenEmpty()
		}
	case proc.ForkNote:
		a.noteWarm(r)
	case proc.Swept:
		t.keeperSwept()
	case proc.Done:
		t.keeperDone(r.Err)
	}
}

func (t *tree) keeperDone(err error) {
	a, keeper := t.agent, t.keeper
	t.keeper = nil
	switch {
	case err != nil:
		a.fail(err)
	case a.hasKeeper():
		keeper.ClearCleanupList()
	default:
		a.retain(keeper)
	}
	t.keeperLeft()
}

func (t *tree) keeperLeft() {
	t.keeper = nil
	for id, c := range t.children {
		if c.ended.IsZero() {
			t.handle(proc.Ended{ID: id, Signal: syscall.SIGKILL, Requested: true})
		}
	}
	if t.finishing {
		t.finish()
	}
}

func (t *tree) pauseChanged(c *child, by syscall.Signal) {
	c.paused = time.Time{}
	if by == 0 {
		return
	}
	since := time.Now()
	c.paused = since
	t.agent.loop.After(pauseTime, func() {
		if c.paused.Equal(since) && !t.agent.suspended {
			t.agent.notice("%s (%s, pid %d) is stopped by %s; `kill -CONT %d` lets it go on",
				c.FullName(), t.agent.Host, c.PID, job.SignalName(by), c.PID)
		}
	})
}

// signal goes to the children with these ranks, or to all.
func (t *tree) signal(signal syscall.Signal, ranks ...int) {
	if t.keeper != nil {
		t.keeper.Signal(signal, ranks...)
	}
}

// stop passes on a signal which, but for the user's own two, tells all children to end within the grace.
func (t *tree) stop(signal syscall.Signal, grace time.Duration) {
	t.signal(signal)
	if signal != syscall.SIGUSR1 && signal != syscall.SIGUSR2 {
		t.killAt = time.Now().Add(grace)
		t.cancel(signal)
	}
}

// finishWhenEmpty clears the tree away as soon as its children have ended.
func (t *tree) finishWhenEmpty() {
	t.finishing = true
	if t.running == 0 {
		t.finish()
	}
}

// finish kills all that is left, and then relays the last output.
func (t *tree) finish() {
	a, keeper := t.agent, t.keeper
	t.finishing = true
	switch {
	case keeper != nil && !t.keeperAsked:
		t.keeperAsked = true
		end := keeper.Finish
		if t.warmRole != "" && a.verdict == nil {
			end = keeper.Sweep
		}
		go func() {
			t.awaitFilters()
			end() // and Done or Swept brings us here again
		}()
	case keeper == nil && !t.draining:
		t.draining = true
		drained := t.drained
		go func() {
			a.UnlessHurried(func() {
				for _, c := range t.children {
					c.closeOutput()
				}
				if drained != nil {
					drained()
				}
			})
			a.loop.Post(func() {
				delete(a.trees, t)
				if t.cleared != nil {
					t.cleared()
				}
				a.stopIfOver()
			})
		}()
	}
}

// awaitFilters returns at once in the usual case, where the pipes have closed with the children.
func (t *tree) awaitFilters() {
	began := time.Now()
	for _, c := range t.children {
		for _, stream := range []*output.Stream{c.stdout, c.stderr} {
			for stream != nil && !stream.AwaitEnd(10*time.Millisecond) {
				if t.agent.Console.Busy() && !t.agent.isHurried() { // the delay is the reader's
					began = began.Add(10 * time.Millisecond)
				} else if time.Since(began) > filterTime || min(time.Since(began), time.Since(c.activity.Last())) > filterQuiet {
					break
				}
			}
		}
	}
}

func (c *child) closeOutput() {
	for _, stream := range []*output.Stream{c.stdout, c.stderr} {
		if stream != nil {
			stream.Close()
		}
	}
	if c.log != nil {
		c.log.Close()
	}
}
