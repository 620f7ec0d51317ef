package agent

import (
	"slices"
	"time"

	"github.com/muster/muster/internal/wire/proto"
)

// A log hears of this many different waits at most, and no more often than this.
const mostWaitNotices, waitNoticeInterval = 100, 20 * time.Second

// say queues output of muster's own, and drops it if nobody is reading stderr.
func (a *Agent) say(print func()) {
	select {
	case a.notices <- print:
	default:
	}
}

// showProgress keeps a line up to date on a terminal. Elsewhere, or where a driver has the terminal, it tells of
// each wait once.
func (a *Agent) showProgress(m proto.Progress) {
	line := ""
	if m.What != "" {
		line = "waiting: " + m.What
	}
	switch {
	case a.Console.Err.Terminal() && (a.Node != 0 || !a.Spec.HasDriver()):
		if line != "" {
			line += " (" + m.For.String() + ")"
		}
		a.say(func() { a.Console.Progress(line) })
	case line == "", slices.Contains(a.waitsTold, line):
	case len(a.waitsTold) < mostWaitNotices && time.Since(a.waitToldAt) >= waitNoticeInterval:
		a.waitsTold, a.waitToldAt = append(a.waitsTold, line), time.Now()
		a.say(func() { a.Console.Say(line) })
	}
}
