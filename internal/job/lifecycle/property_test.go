package lifecycle

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/testkit"
)

// TestEveryJobKeepsItsPromises feeds the machine random events from agents that do as they are told, then stops it.
// The job must end, with nothing running; its verdict must be its first cause; and no process may be killed before its
// grace is over, or much after.
func TestEveryJobKeepsItsPromises(t *testing.T) {
	testkit.Check(t, 10000, func(t *rapid.T) {
		mode := rapid.SampledFrom([]job.Mode{job.Run, job.Run, job.Drive, job.Serve}).Draw(t, "mode")
		stopper := mode == job.Run && rapid.IntRange(0, 3).Draw(t, "stopper") == 0
		spec := newSpec(mode, stopper, rapid.IntRange(0, 3).Draw(t, "sidecar") == 0)
		spec.Nodes, spec.Gang().Ranks = 3, 4
		spec.Grace = rapid.SampledFrom([]time.Duration{spec.Grace, time.Second}).Draw(t, "grace")
		if !stopper && rapid.Bool().Draw(t, "replaceable") {
			spec.Nodes, spec.Spares = 4, rapid.IntRange(0, 2).Draw(t, "spares")
			spec.ReplaceTimeout = rapid.SampledFrom([]time.Duration{0, time.Minute}).Draw(t, "replace timeout")
			spec.Check = rapid.SampledFrom([]string{"", "check"}).Draw(t, "check")
			spec.Gang().MaxRestarts = rapid.IntRange(0, 3).Draw(t, "restarts")
		} else if mode == job.Run && !stopper {
			spec.Gang().MaxRestarts, spec.MinNodes = rapid.IntRange(0, 2).Draw(t, "restarts"), rapid.IntRange(0, 2).Draw(t, "fewest nodes")
		}
		if !stopper && len(spec.Roles) == len(job.NewSpec(mode).Roles) && spec.MinNodes == 0 && rapid.Bool().Draw(t, "roles") {
			splitGang(t, &spec)
		}
		w := &world{t: t, spec: spec, now: time.Unix(1, 0), live: map[job.Process]int{}, lost: map[int]bool{}, told: map[string]time.Time{}}
		w.known, w.inside, w.waiting = map[placed]bool{}, map[job.Process]bool{}, map[job.Process]bool{}
		w.machine = New(spec, slog.New(slog.DiscardHandler), w.now)
		for i := range spec.Nodes {
			w.step(job.Joined{Node: nodeAt(i)})
		}
		if mode == job.Run && len(spec.Roles) == 1 && rapid.Bool().Draw(t, "recoverable") {
			w.recoverable = true
			for rank := range 4 {
				w.call(rank, job.Leaving{})
			}
		}
		for range rapid.IntRange(0, 25).Draw(t, "events") {
			w.disturb()
		}
		w.signal(syscall.SIGQUIT)
		for rounds := 0; w.verdict == nil; rounds++ {
			if len(w.pending) == 0 && w.machine.Deadline().IsZero() || rounds > 100 {
				t.Fatalf("it waits for ever, with the gang %s", w.machine.gangs[0].phase)
			}
			w.proceed()
		}
		if len(w.live) > 0 || len(w.verdict.Lines) > 12 || (w.verdict.ExitCode == 0) != (w.verdict.Reason == job.ReasonOK) {
			t.Fatalf("it ended with %v running, and the verdict %q", w.live, w.verdict.Lines)
		}
		if w.now.Sub(w.signalled) > spec.Grace+time.Second { // the events take a millisecond each
			t.Fatalf("it ended %s after the signal", w.now.Sub(w.signalled))
		}
	})
}

// splitGang makes two roles of the gang. Under a driver, the second may be a pool or a program.
func splitGang(t *rapid.T, spec *job.Spec) {
	a, b := *spec.Gang(), *spec.Gang()
	a.Name, b.Name, a.Ranks = "a", "b", rapid.IntRange(1, 3).Draw(t, "ranks of a")
	b.Ranks -= a.Ranks
	if rapid.Bool().Draw(t, "program") {
		b.Kind, spec.Until = job.Program, rapid.SampledFrom([]string{"", "b"}).Draw(t, "until")
	}
	spec.Roles, spec.Stdin = slices.Replace(spec.Roles, 0, 1, a, b), job.Process{}
}

// world has processes that only SIGKILL ends, or chance.
type world struct {
	t       *rapid.T
	spec    job.Spec
	machine *Machine
	now     time.Time
	live    map[job.Process]int // nodes
	known   map[placed]bool     // all that have been started
	lost    map[int]bool
	pending []job.Event
	verdict *job.Verdict

	told      map[string]time.Time // when each role's present processes were told to end
	signalled time.Time            // when muster first was
	impatient bool                 // somebody has waived the grace

	joins       int
	recoverable bool
	inside      map[job.Process]bool // their function
	waiting     map[job.Process]bool // for Admit or Release

	troubled bool   // something has gone wrong in this attempt
	cause    *cause // the first thing that did, if it admits of no doubt
}

// placed is a process on a host. A replacement that moves before it has come to its function keeps its incarnation.
type placed struct {
	job.Process
	host string
}

type cause struct {
	reason job.Reason
	code   int
}

// befall notes trouble. A cause that comes before any other must be the attempt's verdict.
func (w *world) befall(c *cause) {
	if !w.troubled && w.verdict == nil && len(w.pending) == 0 {
		w.cause = c
	}
	w.troubled = true
}

func (w *world) judge(v job.Verdict) {
	if w.spec.HasRoles() && w.spec.Gang().MaxRestarts > 0 { // the first cause may be one that its role outlives
		return
	}
	if w.spec.FailsOver() && v.Reason == job.ReasonNodeLost && len(w.machine.quorum.losses) > 1 { // the lost may have restarted after it
		return
	}
	if w.cause != nil && (cause{v.Reason, v.ExitCode}) != *w.cause {
		w.t.Fatalf("the first cause was %+v, but the verdict is %q", *w.cause, v.Lines)
	}
}

func (w *world) step(event job.Event) {
	for _, action := range w.machine.Step(w.now, event) {
		switch a := action.(type) {
		case job.Start:
			w.start(a)
		case job.Check:
			w.befall(nil)
			w.pending = append(w.pending, job.Checked{Node: a.Node, Exit: job.Exit{Code: max(0, rapid.IntRange(-5, 1).Draw(w.t, "check"))}})
		case job.Admit:
			w.answer(a.Ranks, !a.Plain)
		case job.Release:
			w.answer(a.Ranks, false)
		case job.Dismiss:
			w.told[a.Role] = w.now
		case job.Signal:
			if a.Ranks != nil {
				for _, p := range w.processes() {
					if p.Role == a.Role && a.Ranks.Has(p.Rank) {
						w.exit(job.Exit{Process: p, Signal: a.Signal, Stopped: true})
					}
				}
			} else if a.Signal == syscall.SIGKILL {
				w.kill(a.Role)
			} else if _, again := w.told[a.Role]; again {
				w.t.Fatalf("%s is told twice to end", a.Role)
			} else {
				w.told[a.Role] = w.now
			}
		case job.Clear:
			for i := range w.spec.Nodes {
				w.pending = append(w.pending, job.Cleared{Role: a.Role, Node: i})
			}
		case job.Record:
			if w.spec.Mode == job.Run && !w.spec.HasRoles() {
				w.judge(a.Verdict)
				w.troubled, w.cause = w.recoverable, nil // a recovery may bring trouble of its own
			}
		case job.End:
			w.judge(a.Verdict)
			w.verdict = &a.Verdict
		}
	}
}

// call has a rank take its next step around the recoverable function.
func (w *world) call(rank int, leaving job.Leaving) {
	view := w.machine.gangs[0].view
	if rank >= view.Size {
		return
	}
	p := view.Process(rank)
	if _, lives := w.live[p]; !lives || w.waiting[p] {
		return
	}
	w.waiting[p], leaving.Process = true, p
	if w.inside[p] {
		w.befall(nil)
		w.step(leaving)
	} else {
		w.step(job.Entering{Process: p})
	}
}

func (w *world) answer(ranks job.RankSet, inside bool) {
	for _, p := range w.processes() {
		if p.Role == job.GangName && ranks.Has(p.Rank) {
			if !w.waiting[p] {
				w.t.Fatalf("%+v is answered, and has asked nothing", p)
			}
			w.waiting[p], w.inside[p] = false, inside
		}
	}
}

func (w *world) start(start job.Start) {
	view := start.View
	for p := range w.live {
		if p.Role == view.Role && !view.Has(p) {
			w.t.Fatalf("%v starts while %+v runs", view, p)
		}
	}
	if r := w.machine.role(view.Role); r != nil && view.Attempt-w.joins > r.MaxRestarts && r.Kind == job.Program {
		w.t.Fatalf("%v is past the budget", view)
	}
	delete(w.told, view.Role)
	for _, rank := range view.Ranks() {
		on := view.ShareOf(rank).Node.Index
		if w.lost[on] || on == job.NoNode {
			w.t.Fatalf("rank %d is started on a lost node", rank)
		}
		if p := view.Process(rank); !w.known[placed{p, view.ShareOf(rank).Node.Host}] {
			w.live[p], w.known[placed{p, view.ShareOf(rank).Node.Host}] = on, true
		}
	}
}

// kill checks the grace. After a signal, that is --grace; only who was told before it may have --fail-grace instead.
func (w *world) kill(role string) {
	told, wasTold := w.told[role]
	graceOver := !w.signalled.IsZero() && !w.now.Before(w.signalled.Add(w.spec.Grace))
	failGraceOver := wasTold && !w.now.Before(told.Add(w.spec.FailGrace)) && (w.signalled.IsZero() || !told.After(w.signalled))
	for _, p := range w.processes() {
		if p.Role != role {
			continue
		}
		if !graceOver && !failGraceOver && !w.impatient && w.machine.role(role).Kind != job.Sidecar {
			w.t.Fatalf("%+v is killed at %v; it was told at %v, and muster at %v", p, w.now, told, w.signalled)
		}
		w.exit(job.Exit{Process: p, Signal: syscall.SIGKILL, Stopped: true})
	}
}

func (w *world) processes() []job.Process {
	return slices.SortedFunc(maps.Keys(w.live), func(a, b job.Process) int {
		return cmp.Or(cmp.Compare(a.Role, b.Role), a.Rank-b.Rank)
	})
}

func (w *world) exit(exit job.Exit) {
	delete(w.live, exit.Process)
	w.pending = append(w.pending, job.Exited{Exit: exit})
}

func (w *world) proceed() {
	if len(w.pending) > 0 {
		event := w.pending[0]
		w.pending = w.pending[1:]
		w.step(event)
	} else if next := w.machine.Deadline(); !next.IsZero() {
		w.befall(nil) // a timeout is trouble too
		w.now = slices.MaxFunc([]time.Time{w.now, next}, time.Time.Compare)
		w.step(job.Tick{})
	}
}

func (w *world) signal(signal syscall.Signal) {
	w.befall(&cause{job.ReasonSignal, 128 + int(signal)})
	w.noteSignal()
	w.step(job.Signalled{Signal: signal})
}

func (w *world) noteSignal() {
	if w.signalled.IsZero() {
		w.signalled = w.now
	}
}

func (w *world) disturb() {
	w.now = w.now.Add(time.Millisecond)
	if next := w.machine.Deadline(); !next.IsZero() && next.Before(w.now) {
		w.now = next
	}
	r := w.machine.gangs[rapid.IntRange(0, len(w.machine.gangs)-1).Draw(w.t, "gang")]
	gang, p := r.Name, job.Process{Role: r.Name, Rank: rapid.IntRange(0, 3).Draw(w.t, "rank"), Incarnation: r.view.Attempt}
	switch rapid.IntRange(0, 18).Draw(w.t, "kind") {
	default:
		if w.recoverable {
			w.call(p.Rank, job.Leaving{Error: tails[rapid.SampledFrom([]string{"", "victim", "waiter", "raised"}).Draw(w.t, "error")]})
		} else if r.Kind == job.Workers {
			for _, p := range w.processes() {
				w.step(job.Ready{Process: p})
			}
			if w.machine.Running(gang) && rapid.Bool().Draw(w.t, "repair") {
				w.step(job.Repair{Role: gang})
			}
		}
	case 0, 1, 2:
		w.proceed()
	case 3, 4, 5:
		w.endOne()
	case 6:
		w.step(rapid.SampledFrom([]job.Event{job.Ready{Process: p}, job.Drained{Role: gang}}).Draw(w.t, "event"))
	case 7:
		if r.Kind == job.Workers {
			w.step(job.Opened{Role: gang})
		}
	case 8:
		w.signal(syscall.SIGTERM)
	case 9:
		if w.machine.Running(gang) {
			w.befall(&cause{job.ReasonTimeout, job.ExitTimeout})
			w.step(job.Hung{Role: gang, Verdict: job.Failure(job.ExitTimeout, os.ErrDeadlineExceeded)})
		}
	case 10:
		event := rapid.SampledFrom([]job.Event{job.Raised{Process: p}, job.Needed{Process: p}, job.StopAsked{}, job.StopAsked{Now: true}}).Draw(w.t, "event")
		if stop, stops := event.(job.StopAsked); stops {
			w.impatient = w.impatient || stop.Now
			if w.spec.Mode != job.Serve {
				w.noteSignal()
			}
		}
		w.befall(nil)
		w.step(event)
	case 12:
		w.spawn()
	case 11:
		if index := 1 + p.Rank%2; !w.lost[index] {
			if w.spec.Spares > 0 || w.spec.ReplaceTimeout > 0 && w.spec.Mode != job.Run {
				w.befall(nil) // it may be a spare, and a pool serves on
			}
			w.befall(&cause{job.ReasonNodeLost, job.ExitInternal})
			w.pending = slices.DeleteFunc(w.pending, func(e job.Event) bool { c, checks := e.(job.Checked); return checks && c.Node == index })
			maps.DeleteFunc(w.live, func(_ job.Process, on int) bool { return on == index })
			w.lost[index] = true
			w.step(job.Lost{Node: index, Why: "silent", Silent: true})
		} else if w.spec.TakesLateNodes() {
			w.befall(nil)
			w.lost[index], w.joins = false, w.joins+1
			late := nodeAt(index)
			late.Host = fmt.Sprint("late", w.joins)
			w.step(job.Joined{Node: late})
		}
	}
}

// spawn has a rank ask for two more, on any host.
func (w *world) spawn() {
	ranks := slices.DeleteFunc(w.processes(), func(p job.Process) bool { return p.Rank == job.Nobody })
	if len(ranks) == 0 {
		return
	}
	app := job.App{Command: job.Command{Args: []string{"child"}}, Ranks: 2, Hosts: rapid.SliceOfN(rapid.SampledFrom([]string{"n0", "n1", "n2"}), 0, 2).Draw(w.t, "hosts")}
	if spawning, err := w.machine.PlanSpawn(rapid.SampledFrom(ranks).Draw(w.t, "parent"), []job.App{app}); err == nil {
		w.step(spawning)
	}
}

// endOne has a process end, and the machine hear of it at once.
func (w *world) endOne() {
	if len(w.live) == 0 {
		return
	}
	exit := job.Exit{Process: rapid.SampledFrom(w.processes()).Draw(w.t, "who"), PID: 1}
	tail := rapid.SampledFrom([]string{"", "raised", "victim", "waiter"}).Draw(w.t, "tail")
	if rapid.Bool().Draw(w.t, "fails") {
		exit.Code, exit.Tail, exit.Raised = 10+exit.Rank, tails[tail], tail != ""
	}
	_, exit.Stopped = w.told[exit.Role]
	own := exit.Failed() && !exit.Stopped && (tail == "" || tail == "raised")
	switch kind := w.machine.parentOf(w.machine.role(exit.Role)).Kind; {
	case own && kind == job.Program:
		w.befall(&cause{job.ReasonRank, exit.Code})
	case own && kind == job.Driver:
		w.befall(&cause{job.ReasonDriver, exit.Code})
	default:
		w.befall(nil)
	}
	delete(w.live, exit.Process)
	w.step(job.Exited{Exit: exit})
}
