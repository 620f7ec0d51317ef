package history

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
)

const (
	// refreshInterval is how often a running job's record is written, which shows other hosts that it still runs.
	refreshInterval = 30 * time.Second
	// witnesses is how many agents record the loss of their leader. All of a large job's would flood the folder.
	witnesses = 3
)

// Writer keeps one agent's file up to date. It writes on a goroutine of its own and ignores errors, so only Wait can
// block. A nil Writer does nothing.
type Writer struct {
	changed chan struct{}
	done    chan struct{}

	mu      sync.Mutex
	file    file
	verdict job.Verdict
	writing time.Time // since when, if it is
	wanted  bool      // this agent is to write
	started bool
}

// NewWriter begins the record of a job, as one of its agents sees it.
func NewWriter(r Record, node, term int) *Writer {
	if node > witnesses {
		return nil
	}
	r.State, r.Started, r.Command = Running, time.Now(), append([]string{}, r.Command...)
	w := &Writer{changed: make(chan struct{}, 1), done: make(chan struct{}), file: file{Version: version, Node: node, Term: term, Record: r}}
	w.update(func() { w.wanted = node == 0 })
	return w
}

// Resize notes the size of the job, which the first view settles and a restart may change.
func (w *Writer) Resize(ranks int) {
	if w != nil && w.file.Record.Size != ranks { // only this goroutine changes it
		w.update(func() { w.file.Record.Size = ranks })
	}
}

// SetAttempts notes the verdicts of the attempts that have ended.
func (w *Writer) SetAttempts(attempts []job.Verdict) {
	w.update(func() { w.verdict.Attempts = slices.Clone(attempts) })
}

// End notes the job's verdict. An agent other than the leader's writes only one that it has reached by itself.
func (w *Writer) End(v job.Verdict, leaderLost bool) {
	w.update(func() {
		w.verdict, w.file.Record.State, w.file.Record.ExitCode = v, Ended, &v.ExitCode
		w.wanted = w.wanted || leaderLost
	})
}

func (w *Writer) update(change func()) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	if w.wanted && !w.started {
		w.started = true
		go w.run()
		return
	}
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// Wait returns when the verdict is written, or once a write has taken as long as the state folder may.
func (w *Writer) Wait() {
	if w == nil {
		return
	}
	w.mu.Lock()
	started, left := w.started, state.WaitLimit
	if !w.writing.IsZero() {
		left -= time.Since(w.writing)
	}
	w.mu.Unlock()
	if started {
		select {
		case <-w.done:
		case <-time.After(left):
		}
	}
}

func (w *Writer) run() {
	defer close(w.done)
	var pruning sync.WaitGroup
	defer pruning.Wait()
	pruning.Go(func() { state.PruneHistory(maxFiles, filesAfterPruning) })
	var path string
	for revision := 0; ; revision++ {
		f, v := w.beginWrite()
		f.Writer, f.Revision, f.Record.Seconds = state.Self(), revision, time.Since(f.Record.Started).Round(time.Millisecond).Seconds()
		path = replace(path, f, v)
		if f.Record.State == Ended {
			return
		}
		w.endWrite()
		select {
		case <-w.changed:
		case <-time.After(refreshInterval):
		}
	}
}

func (w *Writer) beginWrite() (file, job.Verdict) {
	w.mu.Lock()
	defer w.mu.Unlock()
	select {
	case <-w.changed:
	default:
	}
	w.writing = time.Now()
	return w.file, w.verdict
}

func (w *Writer) endWrite() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.writing = time.Time{}
}

// replace returns the path of the writer's newest file. Each has a new name, because renaming over a file makes ext4
// write it to the disk first.
func replace(old string, f file, v job.Verdict) string {
	data, err := f.encode(v)
	if err != nil {
		return old
	}
	path, err := state.PutHistory(fmt.Sprint(f.Record.Job, " ", f.Term, " ", f.Revision), data)
	if err != nil {
		return old
	}
	if old != "" {
		os.Remove(old)
	}
	return path
}
