package agent

import (
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/job"
)

// This file gathers what is known of how a process ended. What that means is for package diagnose.

const (
	// lastWordsTime is how long the news of a failure waits for the last words, which a slow reader or file may hold up.
	lastWordsTime = 100 * time.Millisecond
	// handledAfter: a child that prints to stdout this long after a traceback has carried on.
	handledAfter = time.Second
)

// childEnded tells the leader of an exit.
func (g *group) childEnded(c *child) {
	a, m := g.agent, g.member(c.Rank)
	m.mpi.amend(&m.Exit)
	// A shell reports the SIGKILL of its child as 137.
	if g.role.IsGang() && m.Status() == 128+int(syscall.SIGKILL) && !m.Stopped && host.OOMKills() > a.oomKills {
		m.OutOfMemory = true
		a.oomKills++
	}
	if m.Stopped || !m.Failed() && !m.Unfinalized && g.role.Kind != job.Workers { // its words can wait for Cleared
		a.tell(job.Exited{Exit: m.Exit})
		return
	}
	report := func() {
		exit := m.exit()
		m.reported = exit.Tail
		a.tell(job.Exited{Exit: exit})
	}
	timer := a.loop.After(lastWordsTime, report)
	go func() {
		if m.stderr != nil {
			m.stderr.Flush()
		}
		m.readRecordedError()
		if timer.Stop() {
			a.loop.Post(report)
		}
	}()
}

// recordedError is a traceback that a framework has kept in a file.
type recordedError struct {
	traceback string
	at        time.Time
}

// readRecordedError runs off the loop.
func (m *member) readRecordedError() {
	if !m.group.role.IsGang() {
		return
	}
	if traceback, at := m.place.LastError(); traceback != "" {
		m.recorded.Store(&recordedError{traceback, at})
	}
}

// crash returns the end of the child's stderr, and when the crash report in it began, if it ends in one.
func (c *child) crash() (tail string, began time.Time) {
	tail, began = c.tail.Read()
	uncaught := !c.ended.IsZero() && !c.Stopped && c.Code == 1 // so what it printed afterwards was an exit hook's
	if !uncaught && c.printed.Last().After(began.Add(handledAfter)) {
		return tail, time.Time{}
	}
	return tail, began
}

// exit is the member's exit, with what its stderr says by now, or else what a framework has recorded.
func (m *member) exit() job.Exit {
	exit := m.Exit
	if !exit.Stopped {
		m.tail.Exited(exit.Status())
	}
	tail, began := m.crash()
	exit.Tail, exit.Raised, exit.Ago = tail, !began.IsZero(), time.Since(m.ended)
	if exit.Unfinalized && !exit.Stopped && !exit.Aborted {
		if code, aborted := lastwords.Aborted(tail); aborted {
			exit.Aborted, exit.Code, exit.Signal = true, abortStatus(code), 0
		}
	}
	if exit.Raised {
		exit.Ago = max(exit.Ago, time.Since(began))
	}
	if recorded := m.recorded.Load(); recorded != nil && (exit.Failed() || exit.Stopped) {
		if !exit.Raised {
			exit.Tail = lastwords.Shorten(exit.Tail + "\n" + recorded.traceback)
		}
		exit.Raised, exit.Ago = true, max(exit.Ago, time.Since(recorded.at))
	}
	return exit
}
