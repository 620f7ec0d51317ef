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
	actions []string
}

var errorTexts = map[string]string{"raised": "ValueError: bad batch", "victim": "RuntimeError: Connection closed by peer"}

func (s *scenario) play(t *testing.T, line testkit.Line) []string {
	s.actions = nil
	driver, n := Client(append([]byte(line.Text("by")), 'a')[0]), line.Int("")
	switch line.Verb {
	case "pool":
		s.machine, s.now = newMachine(), time.Unix(0, 0)
		s.step(job.Planned{Plan: job.Plan{Size: line.Int("n")}})
		if !line.Has("unopened") {
			s.step(fromDriver(driver, 0, open, nil))
			s.step(job.Start{})
			s.step(job.Serving{})
		}
		return nil
	case "open":
		request := open
		request.Restart, request.Runtime, request.Size = line.Has("restart"), line.Text("runtime"), line.Int("size")
		s.step(fromDriver(driver, n, request, nil))
	case "submit":
		ranks, _ := job.ParseRankSet(line.Text("ranks"))
		s.step(fromDriver(driver, n, proto.Submit{Name: "f", Ranks: ranks, Timeout: line.Span("timeout"), Gather: line.Has("gather")}, nil))
	case "result":
		result := proto.Result{Error: errorTexts[line.Text("error")], Kind: proto.Kind(line.Text("kind"))}
		s.step(fromWorker(n, s.machine.TaskOf(n).Number, result, nil))
	case "wait":
		until := s.now.Add(line.Span(""))
		for next := s.machine.Deadline(); !next.IsZero() && !next.After(until); next = s.machine.Deadline() {
			s.now = next
			s.step(job.Tick{})
		}
		s.now = until
	default:
		died := job.Verdict{Reason: job.ReasonRank, Culprit: &job.Exit{Code: 9}, Lines: []string{"rank 0 died"}}
		event, known := map[string]any{
			"withdraw": fromDriver(driver, 99, proto.Withdraw{Task: uint64(n)}, nil), "cancel": fromDriver(driver, n, proto.Cancel{}, nil),
			"ack": fromDriver(driver, n, proto.OK{}, nil), "leave": Detached{driver},
			"full":  fromDriver(driver, 0, proto.BufferFull{Task: uint64(n)}, nil),
			"item":  fromWorker(n, 77, proto.Item{Task: s.machine.TaskOf(n).Number}, nil),
			"start": job.Start{View: job.View{Attempt: n}}, "serving": job.Serving{}, "broken": job.Broken{Cause: died}, "drain": job.Drain{},
		}[line.Verb]
		if !known {
			t.Fatalf("unknown event %q", line.Verb)
		}
		s.step(event)
	}
	return s.actions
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
	case proto.Result:
		return strings.TrimSpace(fmt.Sprintf("result of rank %d %s", m.Rank, m.Error))
	}
	return name(message)
}
