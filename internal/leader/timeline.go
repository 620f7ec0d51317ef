package leader

import (
	"fmt"
	"strconv"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/trace"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire/proto"
)

// tracer records for --trace what the leader sees, all by its own clock. The zero value records nothing.
type tracer struct {
	*trace.Writer
	tracks int // that ranks have taken
}

// timeline is one gang's part of that.
type timeline struct {
	*tracer
	role    string
	first   int // the track of its rank 0
	attempt string
	began   time.Time
	started map[int]bool
}

// open waits for the plan, since until then other agents may be checking that the file can be written.
func (t *tracer) open(l *Leader) {
	if l.Spec.Trace == "" || t.Writer != nil {
		return
	}
	t.Writer = trace.Create(l.Spec.Trace, "muster job "+l.Job, l.started, func(err error) {
		l.loop.Post(func() { l.notice("cannot write the trace: " + err.Error()) })
	})
	t.Span(trace.Job, "start", "agents join", l.started)
}

func (t *timeline) addTracks(plan job.Plan) {
	if t.Writer == nil {
		return
	}
	t.first, t.tracks = t.tracks, t.tracks+plan.Size
	for rank := range plan.Size {
		t.Track(t.first+rank, fmt.Sprintf("rank %s (%s)", job.Label(t.role, strconv.Itoa(rank)), plan.ShareOf(rank).Node.Host))
	}
}

func (t *timeline) begin(attempt int, inPlace bool) {
	if t.Writer != nil {
		t.attempt, t.began, t.started = fmt.Sprintf("attempt %d", attempt), time.Now(), map[int]bool{}
		if attempt > 0 && !inPlace {
			t.Mark(trace.Job, job.About(t.role, "restart"), nil)
		}
	}
}

func (t *timeline) recovered() { t.Span(trace.Job, "start", job.About(t.role, "recovery"), t.began) }

// heardFrom ends a rank's start-up, which is the time until it first speaks to muster.
func (t *timeline) heardFrom(rank int, ago time.Duration) {
	if t.started != nil && !t.started[rank] {
		t.started[rank] = true
		t.SpanUntil(t.first+rank, "start", "start-up", t.began, time.Now().Add(-ago))
	}
}

func (t *timeline) waited(rank int, what string, since time.Time) {
	if t.Writer != nil && rank >= 0 {
		t.Span(t.first+rank, "wait", "waiting: "+what, since)
	}
}

func (t *timeline) exited(exit job.Exit) {
	if t.Writer != nil {
		t.Span(t.first+exit.Rank, "life", t.attempt, t.began)
		if exit.Failed() && !exit.Stopped {
			t.Mark(t.first+exit.Rank, exit.How(), lastwords.Of(exit.Tail))
		}
	}
}

// waitedInStore leaves out the key spaces that only muster uses.
func (t *timeline) waitedInStore(w *wait, in proto.Space, what string) {
	if in == proto.UserSpace || in == proto.PMISpace {
		t.waited(w.client.Rank, what, w.since)
	}
}

func (t *timeline) finished(task pool.Finished) {
	t.Span(t.first+task.Rank, "task", task.Name, task.Began)
	if t.Writer != nil && task.Error != "" {
		t.Mark(t.first+task.Rank, "task failed", lastwords.Of(task.Error))
	}
}

// finish records nothing more, and says if the trace is not whole.
func (t *tracer) finish(v job.Verdict) error {
	if v.ExitCode != 0 {
		t.Mark(trace.Job, "verdict", v.Lines)
	}
	err := t.Close()
	*t = tracer{}
	return err
}
