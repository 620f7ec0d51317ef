package ssh

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

func newSupervisor() *supervisor {
	spec := job.Spec{StartTimeout: time.Minute, NodeTimeout: 30 * time.Second, Grace: 7 * time.Second, FailGrace: time.Second}
	return &supervisor{brief: brief{Spec: spec}, nodes: []node{{name: "a"}, {name: "b", slots: 4}}}
}

func order(v job.Verdict) job.Failed {
	return job.Failed{ExitCode: v.ExitCode, Reason: v.Reason, Message: v.Lines[0]}
}

func TestOrderings(t *testing.T) {
	var (
		leader   = leaderAt{[]string{"a:1"}}
		success  = concluded{Job: "id"}
		crash    = concluded{"id", job.Verdict{ExitCode: 3, Lines: []string{"rank 1 failed"}}}
		lostB    = lost(1, "lost b")
		term     = job.Signalled{Signal: syscall.SIGTERM}
		termed   = diagnose.Signalled(syscall.SIGTERM)
		timedOut = job.Failure(job.ExitTimeout, errors.New("gave up after 1m0s: no agent has started on b"))
		diskFull = outputFailed{syscall.ENOSPC}
	)
	briefB := newSupervisor().brief
	briefB.Spec.Nodes, briefB.Spec.NodeRank, briefB.Spec.Slots = 2, 1, 4
	up := func(events ...any) []any { return append([]any{connected{0}, connected{1}}, events...) }
	toBoth := func(message any) []any { return []any{send{0, message}, send{1, message}} }
	for name, c := range map[string]struct {
		events  []any
		actions []any  // for the last event
		verdict string // part of its first line, or "" for success
	}{
		"a late host gets the leader's address after its brief": {
			[]any{connected{0}, leader, connected{1}}, []any{send{1, briefB}, send{1, leader}}, ""},
		"an early one gets it when it is known": {up(leader), toBoth(leader), ""},
		"only agents get leases": {
			[]any{connected{1}, leaseDue{}}, []any{send{1, lease{}}, setTimer{3 * time.Second, leaseDue{}}}, ""},
		"a slow host is named":      {[]any{connected{0}, slowStartDue{}}, []any{say{"waiting: no agent has started on b"}}, ""},
		"and then given up":         {[]any{connected{0}, startTimeoutDue{}}, []any{send{0, order(timedOut)}}, "gave up"},
		"but not once it has begun": {up(startTimeoutDue{}), nil, ""},
		"a host that comes after a failure gets no job": {
			[]any{connected{0}, startTimeoutDue{}, connected{1}}, nil, "gave up"},
		"with no agent there is nothing to wait for": {[]any{lostB}, []any{exit{}}, "lost b"},
		"the end waits for all output":               {up(finished{0, success}, finished{1, success}, drained{0}), nil, ""},
		"and no longer":                              {up(finished{0, success}, finished{1, success}, drained{0}, drained{1}), []any{exit{}}, ""},
		"a lost node ends the others":                {up(lostB), toBoth(order(lostB.Verdict)), "lost b"},
		"the leader's verdict outranks what we saw first": {
			up(lostB, finished{0, crash}), nil, "rank 1 failed"},
		"but its success does not": {up(finished{0, success}, lostB), toBoth(order(lostB.Verdict)), "lost b"},
		"a signal is the leader's to judge": {
			up(term), append([]any{setTimer{10 * time.Second, graceOver{syscall.SIGTERM}}}, toBoth(term)...), ""},
		"unless no job can form": {
			[]any{connected{0}, term},
			[]any{setTimer{10 * time.Second, graceOver{syscall.SIGTERM}}, send{0, order(termed)}, send{0, term}}, "SIGTERM"},
		"or the hosts are frozen": {up(term, graceOver{syscall.SIGTERM}), append(toBoth(order(termed)), exit{}), "SIGTERM"},
		"a signal does not erase a failure": {
			up(lostB, term, graceOver{syscall.SIGTERM}), []any{exit{}}, "lost b"},
		"Ctrl-Z stops the ranks too": {
			up(job.Signalled{Signal: syscall.SIGTSTP}), append([]any{suspendSelf{}}, toBoth(job.Signalled{Signal: syscall.SIGSTOP})...), ""},
		"lost output spoils a success": {up(diskFull, finished{0, success}), nil, "output is lost"},
		"but hides no failure":         {up(diskFull, finished{0, crash}), toBoth(order(crash.Verdict)), "rank 1 failed"},
	} {
		s := newSupervisor()
		var actions []any
		for _, event := range c.events {
			actions = s.step(event)
		}
		if !reflect.DeepEqual(actions, c.actions) {
			t.Errorf("%s: got %+v, want %+v", name, actions, c.actions)
		}
		if v := s.verdict(); (v.ExitCode == 0) != (c.verdict == "") || c.verdict != "" && !strings.Contains(v.Lines[0], c.verdict) {
			t.Errorf("%s: the verdict is %+v", name, v)
		}
	}
}

// Each source's events keep their order, and the sources are interleaved at random.
func TestTheVerdictIsThatOfTheLeaderThatRanTheJob(t *testing.T) {
	from := func(node, term, status int, reason job.Reason) finished {
		return finished{node, concluded{"id", job.Verdict{Term: term, ExitCode: status, Reason: reason, Lines: []string{"why"}}}}
	}
	for name, c := range map[string]struct{ right, other finished }{
		"an agent that was cut off has led in vain": {from(0, 1, 0, job.ReasonOK), from(1, 2, 125, job.ReasonNodeLost)},
		"the first leader was cut off":              {from(1, 2, 0, job.ReasonOK), from(0, 1, 125, job.ReasonNodeLost)},
	} {
		for _, order := range [][]finished{{c.right, c.other}, {c.other, c.right}} {
			s := newSupervisor()
			s.brief.Spec.Spares = 1
			for _, event := range []any{connected{0}, connected{1}, order[0], order[1]} {
				s.step(event)
			}
			if got := s.verdict(); got.ExitCode != 0 || got.Term != c.right.Verdict.Term {
				t.Errorf("%s: got %+v", name, got)
			}
		}
	}
}

func TestInAnyOrderTheLauncherEndsAndTellsEachAgentOfAFailure(t *testing.T) {
	for seed := range uint64(2000) {
		random, s := rand.New(rand.NewPCG(seed, 0)), newSupervisor()
		sources := [][]any{{startTimeoutDue{}}, {leaseDue{}}, {job.Signalled{Signal: syscall.SIGINT}}}[:random.IntN(4)]
		for node := range s.nodes {
			sources = append(sources, [][]any{
				{connected{node}, finished{node, concluded{Job: "id"}}, drained{node}},
				{connected{node}, lost(node, "lost"), drained{node}},
				{lost(node, "unreachable")},
			}[random.IntN(3)])
		}
		briefed, told := map[int]bool{}, map[int]int{}
		for exited := false; !exited; {
			if len(sources) == 0 {
				t.Fatalf("seed %d: it waits for ever", seed)
			}
			i := random.IntN(len(sources))
			for _, action := range s.step(sources[i][0]) {
				switch a := action.(type) {
				case send:
					if _, isBrief := a.message.(brief); isBrief {
						briefed[a.node] = true
					} else if !briefed[a.node] {
						t.Fatalf("seed %d: %+v comes before the brief", seed, a)
					}
					if _, failed := a.message.(job.Failed); failed {
						told[a.node]++
					}
				case exit:
					exited = true
				}
			}
			sources[i] = sources[i][1:]
			sources = slices.DeleteFunc(sources, func(events []any) bool { return len(events) == 0 })
		}
		for node := range briefed {
			if want := min(1, s.verdict().ExitCode); told[node] != want {
				t.Fatalf("seed %d: node %d was told of a failure %d times, not %d", seed, node, told[node], want)
			}
		}
	}
}
