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
	// handledAfter: a child that prints to stdout this long after a traceback has carried on.
	handledAfter = time.Second
	// A child's output may still be passing through a filter of its own, such as tee, when it ends. What holds its
	// pipes gets filterQuiet after the last that it wrote, and filterTime in all, since it may as well be a daemon.
	filterQuiet, filterTime = 500 * time.Millisecond, 5 * time.Second
)

// family is the children under one keeper, which end together: the ranks of an attempt, the driver, or a guest.
type family struct {
	agent      *Agent
	keeper     *proc.Keeper // nil if it could not be started
	children   map[int]*child
	running    int
	clientsOwn bool // a client of the pool named their command

	ended                      func(*child) // may be nil
	cleared                    func()       // all are gone and their output is written; may be nil
	finishing, asked, draining bool
}

// child is a process that the agent started.
type child struct {
	job.Exit // as far as it is known
	started  time.Time
	ended    time.Time
	paused   time.Time

	stdout, stderr *output.Stream // nil where it writes to the terminal itself
	tail           output.Tail
	activity       output.Activity // on either stream
	printed        output.Activity // on stdout
	log            *output.Log
}

func (a *Agent) newFamily(ended func(*child)) *family {
	f := &family{agent: a, keeper: a.Keeper, children: map[int]*child{}, ended: ended}
	a.families[f], a.Keeper = true, nil
	if f.keeper == nil {
		var err error
		if f.keeper, err = proc.NewKeeper(); err != nil {
			a.fail(err)
			return f
		}
		f.keeper.SetCleanupList(a.Files)
		a.retain(nil)
	}
	keeper := f.keeper
	a.keepers.Go(func() { keeper.Follow(func(report any) { a.loop.Post(func() { f.heard(report) }) }) })
	return f
}

func (a *Agent) hasKeeper() bool {
	for f := range a.families {
		if f.keeper != nil {
			return true
		}
	}
	return false
}

// retain keeps on a keeper whose family is gone, in place of any other, so that between attempts and after the last
// there is still one to remove the agent's files if it is killed.
func (a *Agent) retain(keeper *proc.Keeper) {
	if a.retained != nil {
		a.retained.ClearCleanupList()
	}
	a.retained = keeper
}

func (f *family) add(id int) *child {
	c := &child{Exit: job.Exit{Rank: id}, started: time.Now()}
	f.children[id] = c
	f.running++
	return c
}

// spawn starts a child with the files that open returns. A child that cannot start ends at once.
func (f *family) spawn(c *child, p proc.Process, open func(*[]*os.File) error) {
	var files []*os.File
	err := open(&files)
	if err == nil && f.keeper != nil {
		p.ID = c.Rank
		f.keeper.Spawn(p, files...)
		return
	}
	for _, file := range files {
		file.Close()
	}
	if err != nil {
		f.agent.fail(err)
	}
	f.heard(proc.Ended{ID: c.Rank, Requested: true})
}

func (f *family) heard(report any) {
	switch r := report.(type) {
	case proc.Started:
		f.children[r.ID].PID = r.PID
		if r.Failure != nil && f.clientsOwn { // it breaks the pool, as any worker that does not start, and not the job
			f.children[r.ID].tail.Write([]byte(r.Failure.Message + "\n"))
			f.heard(proc.Ended{ID: r.ID, Code: r.Failure.ExitCode})
		} else if r.Failure != nil {
			f.agent.tell(*r.Failure)
			f.heard(proc.Ended{ID: r.ID, Code: r.Failure.ExitCode, Requested: true})
		}
	case proc.Paused:
		f.pauseChanged(f.children[r.ID], r.Signal)
	case proc.Ended:
		c := f.children[r.ID]
		c.ended, c.paused = time.Now(), time.Time{}
		c.Code, c.Signal, c.Stopped, c.Ran = r.Code, r.Signal, c.Stopped || r.Requested, c.ended.Sub(c.started)
		if f.running--; f.ended != nil {
			f.ended(c)
		}
		if f.finishing {
			f.finishWhenEmpty()
		}
	case proc.Done:
		keeper := f.keeper
		if f.keeper = nil; r.Err != nil {
			f.agent.fail(r.Err)
		} else if f.agent.hasKeeper() {
			keeper.ClearCleanupList()
		} else {
			f.agent.retain(keeper)
		}
		for id, c := range f.children {
			if c.ended.IsZero() {
				f.heard(proc.Ended{ID: id, Signal: syscall.SIGKILL, Requested: true})
			}
		}
		if f.finishing {
			f.finish()
		}
	}
}

func (f *family) pauseChanged(c *child, by syscall.Signal) {
	if c.paused = (time.Time{}); by == 0 {
		return
	}
	since := time.Now()
	c.paused = since
	f.agent.loop.After(pauseTime, func() {
		if c.paused.Equal(since) && !f.agent.suspended {
			f.agent.notice("%s (%s, pid %d) is stopped by %s; `kill -CONT %d` lets it go on",
				job.Who(c.Rank), f.agent.Host, c.PID, job.SignalName(by), c.PID)
		}
	})
}

func (f *family) signal(signal syscall.Signal, ids ...int) {
	if f != nil && f.keeper != nil {
		f.keeper.Signal(signal, ids...)
	}
}

// finishWhenEmpty clears the family away as soon as its children have ended.
func (f *family) finishWhenEmpty() {
	f.finishing = true
	if f.running == 0 {
		f.finish()
	}
}

// finish kills all that is left, and then relays the last output.
func (f *family) finish() {
	if f.finishing = true; f.keeper != nil {
		if keeper := f.keeper; !f.asked {
			f.asked = true
			go func() {
				f.awaitFilters()
				keeper.Finish() // and Done brings us here again
			}()
		}
		return
	}
	if f.draining {
		return
	}
	f.draining = true
	a := f.agent
	go func() {
		a.Patiently(func() {
			for _, c := range f.children {
				c.closeOutput()
			}
		})
		a.loop.Post(func() {
			if delete(a.families, f); f.cleared != nil {
				f.cleared()
			}
			a.stopIfOver()
		})
	}()
}

// awaitFilters returns at once in the usual case, where the pipes have closed with the children.
func (f *family) awaitFilters() {
	began := time.Now()
	for _, c := range f.children {
		for _, stream := range []*output.Stream{c.stdout, c.stderr} {
			for stream != nil && c.Rank != job.Sidecar && !stream.AwaitEnd(10*time.Millisecond) {
				if f.agent.Console.Busy() && !f.agent.hurried() { // the delay is the reader's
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

// report is the child's exit, with what its stderr says by now.
func (c *child) report() job.Exit {
	exit := c.Exit
	tail, crashed := c.tail.Read()
	if c.printed.Last().After(crashed.Add(handledAfter)) {
		crashed = time.Time{}
	}
	exit.Tail, exit.Raised, exit.Ago = tail, !crashed.IsZero(), time.Since(c.ended)
	if exit.Raised {
		exit.Ago = max(exit.Ago, time.Since(crashed))
	}
	return exit
}
