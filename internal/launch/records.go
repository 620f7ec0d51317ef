package launch

import (
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/history"
)

// publish leaves a record of the job for the user's other shells, and returns what removes it. A job that is over
// before anybody could look is spared the cost, and a state folder that cannot be written, or hangs, does no harm.
func (l *launcher) publish(m membership, socket string) (withdraw func()) {
	record := state.Record{
		Job: m.welcome.Job, Name: l.Spec.Name, Mode: string(l.Spec.Mode), Ranks: l.Spec.Ranks(), Nodes: l.Spec.Nodes,
		Started: time.Now(), Command: l.Spec.Command(), Socket: socket, Leader: m.addrs,
		NodeTimeout: l.Spec.NodeTimeout,
	}
	path := sync.OnceValue(func() string { path, _ := state.Publish(record); return path })
	remove := func() { withinWaitLimit(func() { os.Remove(path()) }) }
	go state.Sweep()
	if l.Spec.Nodes > 1 { // from another host, the record is the only way to the job
		withinWaitLimit(func() { path() })
		return remove
	}
	timer := time.AfterFunc(100*time.Millisecond, func() { path() })
	return func() {
		if !timer.Stop() {
			remove()
		}
	}
}

// withinWaitLimit waits for work in the state folder, but not for long.
func withinWaitLimit(work func()) {
	done := make(chan struct{})
	go func() { defer close(done); work() }()
	select {
	case <-done:
	case <-time.After(state.WaitLimit):
	}
}

// inHistory reports whether the job is one that the user started by a command. The jobs of a library, and those that
// ranks start, may come by the thousand, and their failures go to the program that started them.
func (l *launcher) inHistory() bool { return l.Owner == nil && !l.place.nested }

// beginHistory returns nil if this agent has nothing to write.
func (l *launcher) beginHistory(m membership) *history.Writer {
	if !l.inHistory() {
		return nil
	}
	r := history.Record{
		Report: job.Report{Job: m.welcome.Job}, Name: l.Spec.Name, Mode: l.Spec.Mode, Size: l.Spec.Ranks(), Nodes: l.Spec.Nodes,
		Leader: m.welcome.Host, Command: l.Spec.Command(),
	}
	if l.Spec.LogDir != "" {
		r.Logs, _ = filepath.Abs(filepath.Join(l.Spec.LogDir, r.Job))
	}
	return history.NewWriter(r, m.welcome.Node, m.welcome.Term-1)
}
