package job

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/muster/muster/internal/diagnose/lastwords"
)

var update = flag.Bool("update", false, "rewrite the scenarios with what the machine does")

// TestScenarios plays the files in testdata. A line is an event or a comment, and the indented lines after it are the
// actions that it brings. "job" begins a scenario, in which all nodes have joined unless it says how many are absent.
func TestScenarios(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("no scenarios")
	}
	for _, path := range paths {
		want, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		var s scenario
		for line := range strings.Lines(string(want)) {
			if !strings.HasPrefix(line, "  ") {
				s.transcript.WriteString(line)
				s.play(t, strings.Fields(line))
			}
		}
		if got := s.transcript.String(); *update {
			os.WriteFile(path, []byte(got), 0o666)
		} else if got != string(want) {
			t.Errorf("%s differs; run with -update and read the diff. It now goes:\n%s", path, got)
		}
	}
}

type scenario struct {
	machine    *Machine
	now        time.Time
	transcript strings.Builder
}

var tails = map[string]string{
	"raised": lastwords.PythonTraceback + "\n  File \"train.py\", line 88, in step\n    check(loss)\nValueError: loss is NaN\n",
	"victim": lastwords.PythonTraceback + "\n  File \"train.py\", line 90, in step\nRuntimeError: Connection closed by peer\n",
}

func (s *scenario) play(t *testing.T, words []string) {
	if len(words) == 0 || words[0] == "#" {
		return
	}
	options := map[string]string{}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		options[key] = value
	}
	has := func(key string) bool { _, given := options[key]; return given }
	number := func(text string) int { n, _ := strconv.Atoi(text); return n }
	span := func(text string) time.Duration { d, _ := time.ParseDuration(text); return d }
	arg := append(words, "")[1]

	switch words[0] {
	case "job":
		spec := NewSpec(Mode(arg))
		spec.Ranks, spec.Nodes, spec.MaxRestarts = number(options["n"]), max(1, number(options["nodes"])), number(options["restarts"])
		spec.MinNodes, spec.LastCall, spec.EpilogueTimeout = number(options["min"]), 30*time.Second, 2*time.Minute
		if spec.Mode == Drive || has("driver") {
			spec.Driver.Args = []string{"driver"}
		}
		s.now = time.Unix(0, 0)
		s.machine = NewMachine(spec, s.now)
		for i := range spec.Nodes - number(options["absent"]) {
			s.step(Joined{node(i)})
		}
	case "exit":
		exit := Exit{Rank: number(arg), PID: 100, Code: number(options["code"]), Signal: unix.SignalNum(options["signal"]), Ran: time.Second}
		exit.Stopped, exit.Unfinalized, exit.Ago = has("stopped"), has("unfinalized"), span(options["ago"])
		exit.Tail, exit.Raised = tails[options["tail"]], has("tail")
		if id, named := map[string]int{"driver": Driver, "epilogue": Epilogue, "sidecar": Sidecar}[arg]; named {
			exit.Rank = id
		}
		s.step(Exited{exit})
	case "wait":
		until := s.now.Add(span(arg))
		for next := s.machine.Deadline(); !next.IsZero() && !next.After(until); next = s.machine.Deadline() {
			s.now = next
			s.step(Tick{})
		}
		s.now = until
	default:
		event, known := map[string]Event{
			"join": Joined{node(number(arg))}, "lost": Lost{number(arg), "silent"}, "cleared": Cleared{Node: number(arg)},
			"raised": Raised{Rank: number(arg)}, "needed": Needed{number(arg)}, "ready": Ready{number(arg)},
			"signal": Signalled{unix.SignalNum(arg), has("again")}, "open": Opened{}, "drained": Drained{}, "stop": StopAsked{},
			"hung": Hung{Failure(ExitTimeout, fmt.Errorf("no progress"))}, "failed": Failed{ExitInternal, ReasonInternal, "a keeper was killed"},
		}[words[0]]
		if !known {
			t.Fatalf("unknown event %q", words[0])
		}
		s.step(event)
	}
	s.now = s.now.Add(time.Millisecond)
}

func node(i int) Node { return Node{Index: i, Host: fmt.Sprint("n", i), Machine: fmt.Sprint("n", i)} }

func (s *scenario) step(event Event) {
	for _, action := range s.machine.Step(s.now, event) {
		text, lines := strings.ToLower(strings.TrimPrefix(fmt.Sprintf("%T", action), "job.")), []string(nil)
		switch a := action.(type) {
		case Planned, Gone:
			continue
		case Start:
			text = fmt.Sprintf("start attempt %d, of %d", a.Attempt, s.machine.plan.Size)
		case StartDriver:
			text = map[bool]string{false: "start the driver", true: "start the epilogue"}[a.Epilogue]
		case Signal:
			text = SignalName(a.Signal) + map[bool]string{true: " to the driver"}[a.Driver]
		case Broken:
			lines = a.Cause.Lines
		case Notice:
			lines = a.Lines
		case End:
			text, lines = fmt.Sprintf("end with %d, %s", a.Verdict.ExitCode, a.Verdict.Reason), a.Verdict.Lines
		}
		fmt.Fprintf(&s.transcript, "  %s\n", strings.Join(append([]string{text}, lines...), "\n    "))
	}
}

// TestEveryStoppedJobEnds feeds the machine random events from agents that do as they are told, then stops it.
func TestEveryStoppedJobEnds(t *testing.T) {
	flag.Set("rapid.seed", "1")
	flag.Set("rapid.checks", "5000")
	rapid.Check(t, func(t *rapid.T) {
		spec := NewSpec(rapid.SampledFrom([]Mode{Run, Drive, Serve}).Draw(t, "mode"))
		spec.Nodes, spec.Ranks, spec.MaxRestarts, spec.EpilogueTimeout = 3, 4, rapid.IntRange(0, 2).Draw(t, "restarts"), time.Minute
		if spec.Mode == Drive || spec.Mode == Run && spec.MaxRestarts == 0 && rapid.Bool().Draw(t, "driver") {
			spec.Driver.Args = []string{"driver"}
		} else if spec.Mode == Run {
			spec.MinNodes = rapid.IntRange(0, 2).Draw(t, "fewest nodes")
		}
		w := &world{t: t, machine: NewMachine(spec, time.Unix(0, 0)), now: time.Unix(0, 0), live: map[int]int{}, lost: map[int]bool{}}
		for i := range spec.Nodes {
			w.step(Joined{node(i)})
		}
		for range rapid.IntRange(0, 25).Draw(t, "events") {
			w.disturb()
		}
		w.step(Signalled{Signal: syscall.SIGQUIT})
		for rounds := 0; w.verdict == nil; rounds++ {
			if len(w.pending) == 0 && w.machine.Deadline().IsZero() || rounds > 100 {
				t.Fatalf("it waits for ever, in phase %d", w.machine.phase)
			}
			w.proceed()
		}
		if len(w.live) > 0 || len(w.verdict.Lines) > 12 || (w.verdict.ExitCode == 0) != (w.verdict.Reason == ReasonOK) {
			t.Fatalf("it ended with %v running, and the verdict %+v", w.live, *w.verdict)
		}
	})
}

// world has processes that only SIGKILL ends, or chance.
type world struct {
	t       *rapid.T
	machine *Machine
	now     time.Time
	plan    Plan
	live    map[int]int // nodes, by process
	lost    map[int]bool
	pending []Event
	verdict *Verdict
}

func (w *world) step(event Event) {
	for _, action := range w.machine.Step(w.now, event) {
		switch a := action.(type) {
		case Planned:
			w.plan = a.Plan
		case Start:
			for rank := range w.plan.Size {
				on := w.plan.ShareOf(rank).Node.Index
				if _, runs := w.live[rank]; runs || w.lost[on] {
					w.t.Fatalf("rank %d is started twice, or on a lost node", rank)
				}
				w.live[rank] = on
			}
		case StartDriver:
			w.live[map[bool]int{false: Driver, true: Epilogue}[a.Epilogue]] = 0
		case Signal:
			for id := Epilogue; id < w.plan.Size && a.Signal == syscall.SIGKILL; id++ {
				if a.Driver == (id < 0) {
					w.exit(Exit{Rank: id, Signal: a.Signal, Stopped: true})
				}
			}
		case Clear:
			for i := range 3 {
				w.pending = append(w.pending, Cleared{Node: i})
			}
		case End:
			w.verdict = &a.Verdict
		}
	}
}

func (w *world) exit(exit Exit) {
	if _, runs := w.live[exit.Rank]; runs {
		delete(w.live, exit.Rank)
		w.pending = append(w.pending, Exited{exit})
	}
}

func (w *world) proceed() {
	if len(w.pending) > 0 {
		event := w.pending[0]
		w.pending = w.pending[1:]
		w.step(event)
	} else if next := w.machine.Deadline(); !next.IsZero() {
		w.now = next
		w.step(Tick{})
	}
}

func (w *world) disturb() {
	rank := rapid.IntRange(0, 3).Draw(w.t, "rank")
	switch rapid.IntRange(0, 5).Draw(w.t, "kind") {
	case 0, 1:
		w.proceed()
	case 2, 3:
		id := rapid.SampledFrom([]int{rank, rank, Driver, Epilogue}).Draw(w.t, "who")
		tail := tails[rapid.SampledFrom([]string{"", "raised", "victim"}).Draw(w.t, "tail")]
		w.exit(Exit{Rank: id, PID: 1, Code: rapid.IntRange(0, 1).Draw(w.t, "code"), Tail: tail, Raised: tail != ""})
	case 4:
		events := []Event{
			Raised{Rank: rank}, Needed{rank}, Ready{rank}, Drained{}, StopAsked{}, StopAsked{Now: true},
			Signalled{Signal: syscall.SIGTERM}, Hung{Failure(ExitTimeout, os.ErrDeadlineExceeded)},
		}
		if w.machine.spec.Mode.Pool() {
			events = append(events, Opened{}, Opened{}, Opened{})
		}
		w.step(rapid.SampledFrom(events).Draw(w.t, "event"))
	case 5:
		index := 1 + rank%2
		for id, on := range w.live {
			if on == index {
				delete(w.live, id)
			}
		}
		w.lost[index] = true
		w.step(Lost{index, "silent"})
	}
}
