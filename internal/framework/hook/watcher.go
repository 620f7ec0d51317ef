package hook

import (
	"bufio"
	"encoding/json"
	"net"
	"path/filepath"
	"sync"
	"time"
)

const (
	// answerTime is how long a watcher may take to answer. One that has been silent for silentAfter is not waited for.
	answerTime, silentAfter = 2 * time.Second, 3 * time.Second
	longestLine             = 16 << 20
)

// Listen opens the socket that the watchers connect to.
func (f Folder) Listen() (net.Listener, error) {
	return net.Listen("unix", filepath.Join(string(f), "agent"))
}

// News is what a watcher says twice a second, and when it is asked.
type News struct {
	Role              string
	Rank, PID, Thread int
	Waiting           float64  // seconds in the present collective
	Idle              *float64 // seconds since it finished one, if it has
	Calls             int64    // changes when it begins or finishes one
	Report            *Report
}

// Watcher is the agent's end of the thread that python/parts/watcher.py runs in a rank. It outlives the process.
type Watcher struct {
	conn net.Conn

	mu       sync.Mutex
	news     News
	heard    time.Time
	report   *Report // the latest, while the rank's calls are as it says
	reported time.Time
	answered chan struct{} // closed by the next report, or by the end
	ended    bool
}

// Serve reads a watcher's messages until it ends, and calls heard after each, and after the end.
func Serve(conn net.Conn, heard func(*Watcher)) {
	defer conn.Close()
	w := &Watcher{conn: conn, answered: make(chan struct{})}
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, longestLine)
	for lines.Scan() {
		var news News
		if json.Unmarshal(lines.Bytes(), &news) != nil {
			break
		}
		w.take(news)
		heard(w)
	}
	w.mu.Lock()
	w.ended = true
	close(w.answered)
	spoke := !w.heard.IsZero()
	w.mu.Unlock()
	if spoke {
		heard(w)
	}
}

func (w *Watcher) take(news News) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if news.Calls != w.news.Calls {
		w.report = nil
	}
	w.news, w.heard = news, time.Now()
	if news.Report != nil {
		w.report, w.reported = news.Report, w.heard
		close(w.answered)
		w.answered = make(chan struct{})
	}
}

// Latest returns what the watcher last said, how long ago, and whether it still runs.
func (w *Watcher) Latest() (news News, ago time.Duration, live bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.news, time.Since(w.heard), !w.ended
}

// Ask returns a fresh report, or else the last that still holds, or nil. To spare a healthy job, a rank reads torch's
// records only if it has stood still for a second, or if it is asked urgently.
func (w *Watcher) Ask(urgently bool) (report *Report, age time.Duration, fresh bool) {
	w.mu.Lock()
	asked, answered := time.Now(), w.answered
	mayAnswer := time.Since(w.heard) < silentAfter && (w.report == nil || !w.report.Final)
	w.mu.Unlock()
	if mayAnswer {
		request := "?"
		if urgently {
			request = "!"
		}
		w.conn.SetWriteDeadline(asked.Add(answerTime))
		w.conn.Write([]byte(request))
		select {
		case <-answered:
		case <-time.After(answerTime):
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.report, time.Since(w.reported), w.report != nil && w.reported.After(asked)
}

// CollectiveThreads are the names of threads that only a process with a gloo or NCCL group has.
var CollectiveThreads = []string{"pt_gloo_runloop", "pt_nccl_watchdg"}
