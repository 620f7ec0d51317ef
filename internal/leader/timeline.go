package leader

import (
	"fmt"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/trace"
)

// timeline records for --trace what the leader sees, all by its own clock. The zero value records nothing.
type timeline struct {
	*trace.Writer
	attempt string
	began   time.Time
	started map[int]bool
}

// openTimeline waits for the plan, since until then other agents may be checking that the file can be written.
func (l *Leader) openTimeline() {
	t := &l.timeline
	if l.Spec.Trace == "" || t.Writer != nil {
		return
	}
	t.Writer = trace.Create(l.Spec.Trace, "muster job "+l.Job, l.started, func(err error) {
		l.loop.Post(func() { l.notice("cannot write the trace: " + err.Error()) })
	})
	t.Span(trace.Job, "start", "agents join", l.started)
	for rank := range l.plan.Size {
		t.Track(rank, fmt.Sprintf("rank %d (%s)", rank, l.plan.ShareOf(rank).Node.Host))
	}
}

func (t *timeline) begin(attempt int) {
	if t.Writer != nil {
		t.attempt, t.began, t.started = fmt.Sprintf("attempt %d", attempt), time.Now(), map[int]bool{}
		if attempt > 0 {
			t.Mark(trace.Job, "restart", nil)
		}
	}
}

// heardFrom ends a rank's start-up, which is the time until it first speaks to muster.
func (t *timeline) heardFrom(rank int) {
	if t.started != nil && rank >= 0 && !t.started[rank] {
		t.started[rank] = true
		t.Span(rank, "start", "start-up", t.began)
	}
}

func (t *timeline) waited(rank int, what string, since time.Time) {
	if t.Writer != nil && rank >= 0 {
		t.Span(rank, "wait", "waiting: "+what, since)
	}
}

func (t *timeline) exited(exit job.Exit) {
	if t.Writer != nil {
		t.Span(exit.Rank, "life", t.attempt, t.began)
		if exit.Failed() && !exit.Stopped {
			t.Mark(exit.Rank, exit.How(), lastwords.Of(exit.Tail))
		}
	}
}

func (l *Leader) closeTimeline(v job.Verdict) {
	if v.ExitCode != 0 {
		l.timeline.Mark(trace.Job, "verdict", v.Lines)
	}
	if err := l.timeline.Close(); err != nil {
		l.notice("the trace is not whole: " + err.Error())
	}
	l.timeline = timeline{}
}
