package lifecycle

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/testkit"
)

// TestScenarios plays the files in testdata. "job" begins a scenario, in which all nodes have joined unless it says how
// many are absent. Events and actions concern the gang, unless they name another role.
func TestScenarios(t *testing.T) {
	var s scenario
	testkit.Play(t, s.play)
}

type scenario struct {
	machine *Machine
	now     time.Time
	actions []string
}

const traceback = "Traceback (most recent call last):\n  File \"train.py\", line "

var tails = map[string]string{
	"raised":  traceback + "88, in step\n    check(loss)\nValueError: loss is NaN\n",
	"victim":  traceback + "90, in step\nRuntimeError: Connection closed by peer\n",
	"waiter":  traceback + "90, in step\nRuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation to complete\n",
	"awaits2": traceback + "90, in step\nmuster.Timeout: rank 2 has not reached the barrier\n",
}

func newSpec(mode job.Mode, stopper, sidecar bool) job.Spec {
	spec := job.NewSpec(mode)
	if stopper {
		spec.Gang().Serves = job.DriverName
		spec.Roles = append(spec.Roles, job.Role{Name: job.DriverName, Kind: job.Driver},
			job.Role{Name: "stopper", Kind: job.Driver, After: job.DriverName, ShutdownTimeout: 2 * time.Minute})
	}
	if sidecar {
		spec.Roles = append(spec.Roles, job.Role{Name: "scheduler", Kind: job.Sidecar, Serves: job.GangName})
	}
	return spec
}

func nodeAt(i int) job.Node {
	return job.Node{Index: i, Host: fmt.Sprint("n", i), HostID: fmt.Sprint("n", i)}
}

// process is the present incarnation of a rank, or of the role that the line names.
func (s *scenario) process(line testkit.Line) job.Process {
	r, rank := s.machine.gangs[0], line.Int("")
	if named := s.machine.role(line.Arg); named != nil {
		r, rank = named, job.Nobody
	} else if name, number := job.CutRole(line.Arg); name != "" {
		r = s.machine.role(name)
		rank, _ = strconv.Atoi(number)
	}
	p := job.Process{Role: r.Name, Rank: rank, Incarnation: max(0, r.view.Attempt)}
	if rank >= 0 && rank < r.view.Size {
		p = r.view.Process(rank)
	}
	if line.Has("stale") {
		p.Incarnation--
	}
	return p
}

func (s *scenario) play(t *testing.T, line testkit.Line) []string {
	s.actions = nil
	switch line.Verb {
	case "job":
		spec := newSpec(job.Mode(line.Arg), line.Has("driver"), line.Has("sidecar"))
		spec.Gang().Ranks, spec.Gang().MaxRestarts = line.Int("n"), line.Int("restarts")
		if line.Has("roles") { // each of n ranks
			gang := *spec.Gang()
			spec.Roles, spec.Until, spec.Stdin = spec.Roles[1:], line.Text("until"), job.Process{}
			for i, name := range strings.Split(line.Text("roles"), ",") {
				gang.Name = name
				spec.Roles = slices.Insert(spec.Roles, i, gang)
			}
		}
		spec.Nodes, spec.MinNodes, spec.LastCall = max(1, line.Int("nodes")), line.Int("min"), 30*time.Second
		spec.Spares, spec.ReplaceTimeout, spec.Check = line.Int("spares"), line.Span("replace"), line.Text("check")
		s.now = time.Unix(0, 0)
		s.machine = New(spec, slog.New(slog.DiscardHandler), s.now)
		if line.Has("succeeds") { // a leader that was killed, or is "silent"
			from := job.Succession{Term: 2, Size: spec.Nodes}
			s.machine = Succeed(spec, s.machine.log, s.now, from, diagnose.LeaderLost("old", "gone"), line.Text("succeeds") != "silent")
		}
		for i := range spec.Nodes - line.Int("absent") {
			n := nodeAt(i)
			n.Survivor = line.Has("succeeds")
			s.step(job.Joined{Node: n})
		}
	case "exit":
		exit := job.Exit{Process: s.process(line), PID: 100, Code: line.Int("code"), Signal: unix.SignalNum(line.Text("signal")), Ran: time.Second}
		exit.Stopped, exit.Unfinalized, exit.Ago = line.Has("stopped"), line.Has("unfinalized"), line.Span("ago")
		exit.Tail, exit.Raised = tails[line.Text("tail")], line.Has("tail")
		s.step(job.Exited{Exit: exit})
	case "enter", "leave": // for each of a set of ranks
		ranks, _ := job.ParseRankSet(line.Arg)
		for _, rank := range ranks {
			if p := s.machine.gangs[0].view.Process(rank); line.Verb == "enter" {
				s.step(job.Entering{Process: p})
			} else {
				s.step(job.Leaving{Process: p, Error: tails[line.Text("error")], Restart: line.Has("restart")})
			}
		}
	case "spawn":
		app := job.App{Command: job.Command{Args: []string{"child"}}, Ranks: line.Int("n"), Hosts: strings.Fields(strings.ReplaceAll(line.Text("hosts"), ",", " "))}
		if spawning, err := s.machine.PlanSpawn(s.process(line), []job.App{app}); err != nil {
			s.actions = []string{"refused: " + err.Error()}
		} else {
			s.step(spawning)
		}
	case "wait":
		until := s.now.Add(line.Span(""))
		for next := s.machine.Deadline(); !next.IsZero() && !next.After(until); next = s.machine.Deadline() {
			s.now = next
			s.step(job.Tick{})
		}
		s.now = until
	default:
		p, gang, n := s.process(line), job.GangName, line.Int("")
		hang := job.Failure(job.ExitTimeout, errors.New("no progress"))
		if line.Arg != "" {
			hang.Culprit = &job.Exit{Process: p, Hung: true}
		}
		event, known := map[string]job.Event{
			"join": job.Joined{Node: nodeAt(n)}, "lost": job.Lost{Node: n, Why: "silent", Silent: true}, "cleared": job.Cleared{Role: p.Role, Node: n},
			"raised": job.Raised{Process: p}, "needed": job.Needed{Process: p}, "ready": job.Ready{Process: p},
			"signal": job.Signalled{Signal: unix.SignalNum(line.Arg), Again: line.Has("again")}, "stop": job.StopAsked{},
			"open": job.Opened{Role: gang}, "drained": job.Drained{Role: gang}, "failed": job.Fail(job.ExitInternal, "a keeper was killed"),
			"inspecting": job.Inspecting{Process: p},
			"inspected": job.Inspected{Process: p, Holdup: job.Holdup{
				Line: "ranks 0-1 have waited 3s in all_reduce 7 for rank 2", Suspects: job.RankSet{2},
				StackOf: map[int]string{2: "main thread, innermost call first:\n  load  data.py:14\n"},
			}},
			"hung": job.Hung{Role: gang, Verdict: hang}, "mpi": job.Obstacle{Role: gang, Why: job.InMPIWorld},
			"checked": job.Checked{Node: n, Exit: job.Exit{Code: line.Int("code"), Tail: "GPU 3 is lost\n"}},
			"repair":  job.Repair{Role: gang}, "evict": job.Evict{Role: gang, Ranks: job.RankSet{n}},
		}[line.Verb]
		if !known {
			t.Fatalf("unknown event %q", line.Verb)
		}
		s.step(event)
	}
	s.now = s.now.Add(time.Millisecond)
	return s.actions
}

func (s *scenario) step(event job.Event) {
	other := func(role string) string {
		if role == job.GangName {
			return ""
		}
		return " the " + role
	}
	for _, action := range s.machine.Step(s.now, event) {
		text, lines := strings.ToLower(strings.TrimPrefix(fmt.Sprintf("%T", action), "job.")), []string(nil)
		switch a := action.(type) {
		case job.Planned, job.Gone:
			continue
		case job.Start:
			text += other(a.View.Role)
			if s.machine.role(a.View.Role).IsGang() {
				text += fmt.Sprintf(" attempt %d, of %d", a.View.Attempt, a.View.Size)
			}
			if a.InPlace {
				text += fmt.Sprint(", as ", a.View.Incarnations)
			}
		case job.Check:
			text += fmt.Sprint(" node ", a.Node)
		case job.StandBy:
			text += fmt.Sprint(" node ", a.Node)
		case job.Admit:
			text += " " + a.Ranks.String() + map[bool]string{true: ", for the last time"}[a.Plain]
		case job.Release:
			text += " " + a.Ranks.String() + map[bool]string{true: ", to call again"}[a.Again] + map[bool]string{true: ", with an error"}[a.Failed]
		case job.Died:
			lines = a.Cause.Lines
		case job.Signal:
			text = job.SignalName(a.Signal) + strings.Replace(other(a.Role), " ", " to ", 1)
			if a.Ranks != nil {
				text += " to " + a.Ranks.Named()
			}
		case job.Finished:
			text += other(a.Role)
		case job.Removed:
			text += other(a.Role)
		case job.Clear:
			text += other(a.Role)
		case job.Record:
			text += strings.TrimSuffix(other(a.Verdict.Role), " the ") + fmt.Sprintf(" attempt %d: %s", a.Verdict.Attempt, a.Verdict)
			if a.Verdict.Replaced != nil {
				text += ", replacing " + a.Verdict.Replaced.String()
			}
		case job.Broken:
			lines = a.Cause.Lines
		case job.Notice:
			lines = a.Lines
			if lines == nil {
				continue
			}
		case job.End:
			text, lines = fmt.Sprintf("end with %d, %s", a.Verdict.ExitCode, a.Verdict.Reason), a.Verdict.Lines
		}
		s.actions = append(s.actions, strings.Join(append([]string{text}, lines...), "\n    "))
	}
}
