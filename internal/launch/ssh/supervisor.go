package ssh

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

// reportTimeout is how long agents get to report once their ranks have been killed.
const reportTimeout = 2 * time.Second

// The events, besides job.Signalled and leaderAt.
type (
	connected struct{ node int }
	finished  struct { // it has given its verdict, is lost, or was never reached
		node int
		concluded
	}
	drained         struct{ node int } // all its output is printed
	outputFailed    struct{ err error }
	leaseDue        struct{}
	slowStartDue    struct{}
	startTimeoutDue struct{}
	graceOver       struct{ signal syscall.Signal }
)

// The actions.
type (
	send struct {
		node    int
		message any
	}
	setTimer struct {
		after time.Duration
		event any
	}
	say         struct{ line string }
	suspendSelf struct{}
	exit        struct{}
)

type node struct {
	name             string
	slots            int
	connected, ended bool
}

// A supervisor makes the launcher's decisions, with no I/O, clock or goroutine. It decides as little as it can: it
// tells the agents of whatever goes wrong on its side, and waits until each has given its verdict or is lost.
type supervisor struct {
	brief      brief
	nodes      []node
	leader     *leaderAt
	outcome    concluded    // the leader's
	failure    *job.Verdict // the first that we knew of
	lostNode   *job.Verdict // the first loss that the job may have outlived
	lostOutput error
	over       bool // a leader has ended the job well
	actions    []any
}

// step takes one event, and returns what to do about it.
func (s *supervisor) step(event any) []any {
	s.actions = nil
	switch e := event.(type) {
	case leaseDue:
		s.broadcast(lease{})
		s.do(setTimer{s.brief.Spec.NodeTimeout / renewals, e})
	case slowStartDue:
		if names := s.starting(); names != "" {
			s.do(say{"waiting: no agent has started on " + names})
		}
	case startTimeoutDue:
		if names := s.starting(); names != "" && (s.leader == nil || !s.brief.Spec.TakesLateNodes()) { // else the leader judges
			s.fail(job.Failure(job.ExitTimeout, fmt.Errorf("gave up after %s: no agent has started on %s", s.brief.Spec.StartTimeout, names)))
		}
	case connected:
		s.connect(e.node)
	case leaderAt:
		s.leader = &e
		s.broadcast(e)
	case finished:
		s.finish(e)
	case drained:
		s.nodes[e.node].ended = true
	case outputFailed:
		if errors.Is(e.err, syscall.EPIPE) {
			s.signal(job.Signalled{Signal: syscall.SIGPIPE})
		} else {
			s.lostOutput = fmt.Errorf("the job succeeded, but some of its output is lost: %w", e.err)
		}
	case job.Signalled:
		s.signal(e)
	case graceOver:
		s.fail(diagnose.Signalled(e.signal))
		return append(s.actions, exit{})
	}
	if !slices.ContainsFunc(s.nodes, func(n node) bool { return !n.ended }) {
		s.do(exit{})
	}
	return s.actions
}

// finish takes an agent's verdict. Where the job can outlive a node, only that of its latest leader ends it.
func (s *supervisor) finish(e finished) {
	spec := s.brief.Spec
	if s.knowsBetter(e) {
		s.outcome = e.concluded
	}
	spec.Nodes = len(s.nodes)
	outlived := e.Verdict.Reason == job.ReasonNodeLost && spec.TakesLateNodes() && (e.node > 0 || spec.FailsOver() && s.leader != nil)
	switch {
	case outlived:
		s.lostNode = cmp.Or(s.lostNode, &e.Verdict)
		if e.Verdict.Term == 0 && e.Job == "" {
			s.do(say{"going on without it: " + e.Verdict.Lines[0]})
		}
	case e.Verdict.ExitCode != 0:
		s.fail(e.Verdict)
	case spec.TakesLateNodes() && s.failure == nil && !s.over: // whoever has yet to come
		s.over = true
		s.abandonStarts(job.Failure(job.ExitInternal, errors.New("the job has ended")))
	}
}

// knowsBetter reports whether an agent's verdict should replace the one that we hold as the leader's. An agent that was
// cut off may have made itself a leader in vain, so a later term counts only against the loss of a node.
func (s *supervisor) knowsBetter(e finished) bool {
	switch held, v := s.outcome.Verdict, e.Verdict; {
	case e.Job == "" || v.Term == 0 && e.node > 0: // it is no leader's
		return false
	case s.outcome.Job == "":
		return true
	case v.Term == held.Term:
		return e.node == 0 || len(v.Ranks) > len(held.Ranks)
	default:
		return held.Reason == job.ReasonNodeLost && (v.Reason != job.ReasonNodeLost || v.Term > held.Term)
	}
}

// verdict is the job's, after exit.
func (s *supervisor) verdict() job.Verdict {
	switch {
	case s.outcome.Verdict.ExitCode != 0:
	case s.failure != nil && (s.outcome.Job == "" || !s.brief.Spec.TakesLateNodes()):
		return *s.failure
	case s.outcome.Job == "" && s.lostNode != nil:
		return *s.lostNode
	case s.lostOutput != nil:
		return job.Failure(job.ExitInternal, s.lostOutput)
	}
	return s.outcome.Verdict
}

func (s *supervisor) do(actions ...any) { s.actions = append(s.actions, actions...) }

func (s *supervisor) broadcast(message any) {
	for index, n := range s.nodes {
		if n.connected {
			s.do(send{index, message})
		}
	}
}

// connect briefs an agent, unless the job has failed without it.
func (s *supervisor) connect(index int) {
	if s.nodes[index].ended {
		return
	}
	s.nodes[index].connected = true
	b := s.brief
	b.Spec.Nodes, b.Spec.NodeRank, b.Spec.Slots = len(s.nodes), index, s.nodes[index].slots
	s.do(send{index, b})
	if s.leader != nil {
		s.do(send{index, *s.leader})
	}
}

func (s *supervisor) signal(e job.Signalled) {
	switch e.Signal {
	case syscall.SIGTSTP:
		e = job.Signalled{Signal: syscall.SIGSTOP}
		s.do(suspendSelf{})
	case syscall.SIGCONT, syscall.SIGUSR1, syscall.SIGUSR2:
	default:
		grace := s.brief.Spec.Grace + s.brief.Spec.FailGrace
		if e.Again {
			grace = 0
		}
		// Neither a frozen host nor a reader that takes no more output may keep the user waiting.
		s.do(setTimer{grace + reportTimeout, graceOver{e.Signal}})
		if s.starting() != "" {
			s.fail(diagnose.Signalled(e.Signal))
		}
	}
	s.broadcast(e)
}

// fail ends the job, if it is not ending already.
func (s *supervisor) fail(v job.Verdict) {
	if s.failure != nil {
		return
	}
	s.failure = &v
	s.abandonStarts(v)
}

// abandonStarts gives up on the nodes that have no agent yet, and tells the others why the job ends.
func (s *supervisor) abandonStarts(v job.Verdict) {
	s.broadcast(job.Failed{ExitCode: v.ExitCode, Reason: v.Reason, Message: v.Lines[0]})
	for index, n := range s.nodes {
		s.nodes[index].ended = n.ended || !n.connected
	}
}

// starting names the hosts that have yet to start their agents, if there are any.
func (s *supervisor) starting() string {
	const most = 8
	var names []string
	for _, n := range s.nodes {
		if !n.connected && !n.ended {
			names = append(names, n.name)
		}
	}
	if len(names) > most {
		names = append(names[:most], fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(names, ", ")
}
