package pool

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/testkit"
	"github.com/muster/muster/internal/wire/proto"
)

// TestScenarios plays the files in testdata. "pool" begins a scenario, whose workers serve driver a unless it says
// "unopened". Drivers are letters, and a driver's first word after the verb is its number for the call. A worker's is
// its rank.
func TestScenarios(t *testing.T) {
	var s scenario
	testkit.Play(t, s.play)
}

const grace = 5 * time.Second

func newMachine() *Machine {
	return New(Config{
		Job: "j", Role: job.Role{Name: job.GangName, Kind: job.Workers}, FailGrace: grace, Log: slog.New(slog.DiscardHandler),
		Awaited: func() string { return "rank 0 is still starting" }, CanRestart: func() error { return nil },
		Obstacle: func() string { return "" },
	})
}

func fromDriver(id Client, call int, message any, body Body) Request {
	return Request{From: id, Process: job.Process{Rank: job.Nobody}, Call: uint64(call), Message: message, Body: body}
}

func fromWorker(rank int, call uint64, message any, body Body) Request {
	return Request{From: Client(rank), Process: job.Process{Rank: rank}, Call: call, Message: message, Body: body}
}

var open = proto.Open{Worker: job.Command{Args: []string{"worker"}}}

type scenario struct {
	machine *Machine
	now     time.Time
	view    job.View
	actions []string
}

var errorTexts = map[string]string{"raised": "ValueError: bad batch", "victim": "RuntimeError: Connection closed by peer"}

func (s *scenario) play(t *testing.T, line testkit.Line) []string {
	s.actions = nil
	driver, n := Client(append([]byte(line.Text("by")), 'a')[0]), line.Int("")
	task := uint64(line.Int("task")) // of a worker's message; by default the one that it is in
	if task == 0 && s.machine != nil {
		task = s.machine.TaskOf(n).Number
	}
	switch line.Verb {
	case "pool":
		s.machine, s.now = newMachine(), time.Unix(0, 0)
		s.view = job.NewView("", -1, job.Plan{Size: line.Int("n")})
		s.step(job.Planned{Plan: s.view.Plan})
		if !line.Has("unopened") {
			s.step(fromDriver(driver, 0, open, nil))
			s.start(nil)
			s.step(job.Serving{})
		}
		return nil
	case "open":
		request := open
		request.Restart, request.Runtime, request.Size = line.Has("restart"), line.Text("runtime"), line.Int("size")
		request.Repair = line.Has("repair")
		s.step(fromDriver(driver, n, request, nil))
	case "submit":
		ranks, _ := job.ParseRankSet(line.Text("ranks"))
		s.step(fromDriver(driver, n, proto.Submit{Name: "f", Ranks: ranks, Timeout: line.Span("timeout"), Gather: line.Has("gather"), Any: line.Has("any")}, nil))
	case "result":
		result := proto.Result{Error: errorTexts[line.Text("error")], Kind: proto.Kind(line.Text("kind"))}
		s.step(fromWorker(n, task, result, nil))
	case "start":
		replaced, _ := job.ParseRankSet(line.Text("replacing"))
		s.start(replaced)
	case "wait":
		until := s.now.Add(line.Span(""))
		for next := s.machine.Deadline(); !next.IsZero() && !next.After(until); next = s.machine.Deadline() {
			s.now = next
			s.step(job.Tick{})
		}
		s.now = until
	default:
		event, known := map[string]any{
			"withdraw": fromDriver(driver, 99, proto.Withdraw{Task: uint64(n)}, nil), "cancel": fromDriver(driver, n, proto.Cancel{}, nil),
			"ack": fromDriver(driver, n, proto.OK{}, nil), "leave": Detached{driver},
			"full": fromDriver(driver, 0, proto.BufferFull{Task: uint64(n)}, nil),
			"item": fromWorker(n, 77, proto.Item{Task: task}, nil), "overlap": fromWorker(n, task, proto.Overlap{}, nil),
			"died": job.Died{Cause: death(n)}, "serving": job.Serving{}, "broken": job.Broken{Cause: death(0)}, "drain": job.Drain{},
		}[line.Verb]
		if !known {
			t.Fatalf("unknown event %q", line.Verb)
		}
		s.step(event)
	}
	return s.actions
}

func death(rank int) job.Verdict {
	culprit := &job.Exit{Process: job.Process{Rank: rank}, PID: 100, Code: 9}
	return job.Verdict{Reason: job.ReasonRank, Culprit: culprit, Lines: []string{fmt.Sprintf("rank %d died", rank)}}
}

// next is the start of the attempt after a view's, with new workers for these ranks, or for all.
func next(view job.View, replaced job.RankSet) job.Start {
	if replaced == nil {
		return job.Start{View: job.NewView("", view.Attempt+1, view.Plan)}
	}
	return job.Start{View: view.Replacing(view.Attempt+1, replaced), InPlace: true}
}

func (s *scenario) start(replaced job.RankSet) {
	start := next(s.view, replaced)
	s.view = start.View
	s.step(start)
}

func (s *scenario) step(event any) {
	for _, action := range s.machine.Step(s.now, event) {
		var text string
		switch a := action.(type) {
		case Send:
			text = fmt.Sprintf("to %c, call %d: %s", rune(a.To), a.Call, describe(a.Message))
			if a.To < 'a' {
				text = fmt.Sprintf("to rank %d: %s", a.To, describe(a.Message))
			}
		case Assign:
			text = fmt.Sprintf("assign task %d to %s", a.Task, a.Ranks.Named())
		case Abort:
			text = fmt.Sprintf("%s %s: %s", map[bool]string{true: "interrupt", false: "abort"}[a.Over.Interrupt], a.Ranks.Named(), a.Over.Why)
		case FailBarrier:
			text = fmt.Sprintf("no barrier in task %d: %s", a.Task, a.Why)
		case Tell:
			text = "tell the job: " + name(a.Event)
		default:
			continue
		}
		s.actions = append(s.actions, text)
	}
}

func name(message any) string {
	_, name, _ := strings.Cut(fmt.Sprintf("%T", message), ".")
	return strings.ToLower(name)
}

func describe(message any) string {
	switch m := message.(type) {
	case proto.Error:
		return fmt.Sprintf("%s: %s", m.Kind, m.Message)
	case proto.Pool:
		if m.Replaced != nil {
			return "pool, having replaced " + m.Replaced.Named()
		}
	case proto.Result:
		return strings.TrimSpace(fmt.Sprintf("result of rank %d %s", m.Rank, m.Error))
	}
	return name(message)
}
