package agent

import (
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
)

// followSignals outlives the loop, since a signal must still cut short the wait for the last output.
func (a *Agent) followSignals() {
	for {
		select {
		case <-a.closed: // under another leader, they are the next agent's
			return
		case order := <-a.Orders:
			a.gotEndSignal.Store(true)
			a.tell(order)
		case event := <-a.Trouble:
			a.tell(event)
		case s, open := <-a.Signals:
			if !open {
				return
			}
			a.signalled(s)
		}
	}
}

func (a *Agent) signalled(s job.Signalled) {
	switch s.Signal {
	case syscall.SIGTSTP, syscall.SIGSTOP: // the second is a Ctrl-Z on another host, which leaves us running
		a.loop.Post(func() { a.suspend(s.Signal == syscall.SIGTSTP) })
		return
	case syscall.SIGCONT:
		a.loop.Post(a.resume)
		return
	case syscall.SIGUSR1, syscall.SIGUSR2:
	case syscall.SIGINT:
		if _, foreground := proc.Terminal(); foreground && a.driverOwnsTerminal() {
			return
		}
		fallthrough
	default:
		// A Ctrl-C that was the driver's does not make this one the second.
		s.Again = a.gotEndSignal.Swap(true) && s.Again
		if s.Again {
			a.hurry()
		}
		time.AfterFunc(a.Spec.Grace, a.hurry)
	}
	a.tell(s)
}

func (a *Agent) driverOwnsTerminal() (owns bool) {
	a.loop.Call(func() {
		for _, g := range a.groups {
			owns = owns || g.role.Kind == job.Driver && g.running > 0
		}
	})
	return owns
}

// pause sends SIGSTOP or SIGCONT to the processes that do not get them from the terminal, as a driver does.
func (a *Agent) pause(signal syscall.Signal) {
	for _, g := range a.groups {
		if g.role.Kind != job.Driver {
			g.signal(signal)
		}
	}
}

// suspend stops the ranks, and then perhaps muster itself.
func (a *Agent) suspend(self bool) {
	a.suspended = true
	a.pause(syscall.SIGSTOP)
	if self {
		a.stopSelfAfterRanks(time.Now().Add(time.Second))
	}
}

func (a *Agent) stopSelfAfterRanks(latest time.Time) {
	runs := func(m *member) bool { return m.ended.IsZero() && m.paused.IsZero() }
	running := false
	for _, g := range a.groups {
		running = running || g.role.IsGang() && slices.ContainsFunc(g.members, runs)
	}
	switch {
	case !a.suspended:
	case !running || time.Now().After(latest):
		syscall.Kill(os.Getpid(), syscall.SIGSTOP) // Go cannot restore SIGTSTP's default action
	default:
		a.loop.After(5*time.Millisecond, func() { a.stopSelfAfterRanks(latest) })
	}
}

func (a *Agent) resume() {
	if a.suspended {
		a.suspended = false
		a.pause(syscall.SIGCONT)
		for t := range a.trees { // an overdue notice could beat the news that they go on
			for _, c := range t.children {
				c.paused = time.Time{}
			}
		}
	}
}
