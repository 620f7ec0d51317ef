// Package lifecycle decides a job's life: when its roles start, are stopped and start again, and with what verdict
// it ends. It is a state machine that takes events and returns actions, with no I/O, goroutines or clock.
//
// The job first waits for its agents. From then on each role goes round the phases in role.go, with deadlines of its
// own, and the job ends once all are idle and none will start again. testdata has the orders of events as text.
package lifecycle

import (
	"fmt"
	"log/slog"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/job"
)

type stage string

const (
	joining stage = "joining" // agents are still to come
	begun   stage = "begun"
	ended   stage = "ended"
)

// Machine is the state of one job. Feed it events with Step, carry out the actions that come back, and send a Tick
// when Deadline comes.
type Machine struct {
	spec    job.Spec
	log     *slog.Logger
	now     time.Time
	actions []job.Action
	changed bool // some phase has, so another may be able to

	stage  stage
	nodes  map[int]*node
	plan   job.Plan
	roles  []*role
	gangs  []*role // the first of the roles; spawned ones are not among them
	spawns int     // so far

	vacancies map[int]job.Verdict // why, by the number of the share
	news      []string            // of shares that have moved, for when processes start there

	newNodes bool // some may not know that they are spares

	term        int
	quorum      quorum
	predecessor *predecessor

	outcome    *job.Verdict // why the job ends, once that is decided
	final      bool         // no role starts again
	lostOutput string
	signalled  map[syscall.Signal]time.Time

	// Deadlines; zero when not set.
	lastCall, joinBy, replaceBy time.Time
	shutdownBy                  time.Time // see job.Role.ShutdownTimeout
	graceEnds                   time.Time // after a signal to muster
	hurryAt                     time.Time // after a served pool was asked to stop
}

// New returns a machine that waits for spec.Nodes agents.
func New(spec job.Spec, log *slog.Logger, now time.Time) *Machine {
	m := &Machine{
		spec: spec, log: log, stage: joining, joinBy: now.Add(spec.StartTimeout),
		term: 1, nodes: map[int]*node{}, vacancies: map[int]job.Verdict{}, signalled: map[syscall.Signal]time.Time{},
	}
	first := 0
	for _, described := range spec.Roles {
		r := newRole(described, first)
		m.roles, first = append(m.roles, r), first+r.Ranks
		if r.IsGang() {
			m.gangs = append(m.gangs, r)
		}
	}
	return m
}

// Step takes one event, which the leader learnt of at now, and returns what to do about it.
func (m *Machine) Step(now time.Time, event job.Event) []job.Action {
	if m.stage == ended {
		return nil
	}
	m.now, m.actions = now, nil
	m.log.Debug("event", "type", typeOf{event}, "fields", event)
	m.handle(event)
	for m.changed = true; m.changed && m.stage != ended; {
		m.changed = false
		m.advance()
	}
	return m.actions
}

func (m *Machine) do(action job.Action) {
	m.log.Debug("action", "type", typeOf{action}, "fields", action)
	m.actions = append(m.actions, action)
}

// typeOf is formatted only if the log is on.
type typeOf struct{ value any }

func (t typeOf) LogValue() slog.Value { return slog.StringValue(fmt.Sprintf("%T", t.value)) }

// advance moves on whatever has completed its phase.
func (m *Machine) advance() {
	switch {
	case m.stage == joining && m.outcome != nil:
		m.becomeEnded()
	case m.predecessor != nil:
		m.advanceSuccession()
	case m.stage == joining && m.complete():
		m.becomeBegun()
	case m.stage == begun:
		for _, r := range m.roles {
			m.advanceRole(r)
		}
		busy := slices.ContainsFunc(m.roles, func(r *role) bool { return r.phase != idle || r.wanted && !m.ending() })
		m.standBy()
		awaitsClients := len(m.pools()) > 0 && !m.ending()
		if !m.changed && !busy && !awaitsClients {
			m.becomeEnded()
		}
	}
}

func (m *Machine) becomeBegun() {
	m.stage, m.changed = begun, true
	m.joinBy, m.lastCall = time.Time{}, time.Time{}
	m.log.Debug("job", "stage", m.stage, "nodes", len(m.nodes))
	if m.term <= 1 && m.spec.MinNodes == 0 { // its spares count, though they may be a moment late
		m.quorum.grow(m.now, m.spec.Nodes)
	} else {
		m.quorum.grow(m.now, len(m.nodes))
	}
	m.makePlan()
}

func (m *Machine) becomeEnded() {
	m.decide(job.Verdict{Reason: job.ReasonOK})
	v := *m.outcome
	if v.ExitCode == 0 && m.lostOutput != "" {
		v = job.Failure(job.ExitInternal, fmt.Errorf("the job succeeded, but some of its output is lost: %s", m.lostOutput))
	}
	v.Term = m.term
	for _, r := range m.gangs {
		if len(m.gangs) == 1 || r.Name == v.Role {
			v.Role, v.Attempt = r.Name, r.view.Attempt
		}
		if len(m.gangs) > 1 && r.recorded < r.view.Attempt { // a sole gang's last attempt has the job's verdict
			last := v
			last.Role, last.Ranks = r.Name, nil
			m.record(r, last)
		}
		v.Ranks = append(v.Ranks, r.evidence.Exits()...)
	}
	m.stage = ended
	m.log.Debug("job", "stage", m.stage)
	m.do(job.End{Verdict: v})
}

// decide settles why the job ends. The first cause stands.
func (m *Machine) decide(v job.Verdict) {
	if m.outcome == nil {
		m.outcome = &v
		m.log.Debug("job", "verdict", v)
	}
}

// finalize rules out restarts, and any further waiting for ranks to end by themselves.
func (m *Machine) finalize() { m.final, m.shutdownBy = true, time.Time{} }

// ending reports whether the job is on its way to its end.
func (m *Machine) ending() bool { return m.outcome != nil || m.final }

// active returns the roles of a kind that have processes, or leftovers of them.
func (m *Machine) active(kind job.Kind) []*role {
	return slices.DeleteFunc(slices.Clone(m.roles), func(r *role) bool { return r.Kind != kind || r.phase == idle })
}

func (m *Machine) pools() []*role {
	return slices.DeleteFunc(slices.Clone(m.gangs), func(r *role) bool { return r.Kind != job.Workers })
}

// external reports whether the ranks exist already. Such a job has one gang.
func (m *Machine) external() bool { return m.gangs[0].Kind == job.External }

// draining reports whether a pool has tasks to finish, which may need any other gang.
func (m *Machine) draining() bool {
	return slices.ContainsFunc(m.gangs, func(r *role) bool { return r.draining })
}

func (m *Machine) driven() bool {
	return slices.ContainsFunc(m.roles, func(r *role) bool { return r.Kind == job.Driver && r.phase != idle })
}

// role returns the role of this name, or nil.
func (m *Machine) role(name string) *role {
	if i := slices.IndexFunc(m.roles, func(r *role) bool { return r.Name == name }); i >= 0 {
		return m.roles[i]
	}
	return nil
}

// member returns the role of a process, or nil if the process is not in the role's present view.
func (m *Machine) member(p job.Process) *role {
	if r := m.role(p.Role); r != nil && r.view.Has(p) {
		return r
	}
	return nil
}

// NodeOf returns the agent that has a process, unless the process is not a member.
func (m *Machine) NodeOf(p job.Process) (node int, member bool) {
	if r := m.member(p); r != nil {
		return r.view.ShareOf(p.Rank).Node.Index, true
	}
	return 0, false
}

// Running reports whether a gang's ranks have started, and nothing has begun to end them.
func (m *Machine) Running(gang string) bool {
	r := m.role(gang)
	return m.stage == begun && r != nil && r.phase == running
}

// Renews reports whether a gang's attempt is over or failing, and another is to follow.
func (m *Machine) Renews(gang string) bool {
	r := m.role(gang)
	restarts := r.Kind == job.Program && r.phase != idle && r.mayRestart() && (r.cause != nil || r.evidence.Troubled())
	return !m.ending() && (r.wanted || r.phase == recovering || restarts)
}

// Begun reports whether the job has all the agents that it needs.
func (m *Machine) Begun() bool { return m.stage != joining }

// Absent lists the nodes that have not joined.
func (m *Machine) Absent() job.RankSet {
	return job.RanksWhere(m.spec.Nodes, func(index int) bool { _, here := m.nodes[index]; return !here })
}

func (m *Machine) checking(r *role) job.RankSet {
	return job.RanksWhere(m.spec.Nodes, func(index int) bool { return m.nodes[index] != nil && m.nodes[index].checks[r] == checking })
}

// Awaited says what a gang is waiting for in order to start, or nothing once it has.
func (m *Machine) Awaited(gang string) string {
	r := m.role(gang)
	if r == nil { // it was spawned, and has ended
		return ""
	}
	vacant, hasVacancy := r.plan.On(job.NoNode)
	switch {
	case m.predecessor != nil:
		return fmt.Sprintf("the leader is lost; %d of %d nodes follow the new one", m.survivors(), m.predecessor.Size)
	case hasVacancy && !r.finished:
		return "no agent has come for " + vacant.Ranks().Named()
	case m.spec.Check != "" && len(m.checking(r)) > 0:
		return fmt.Sprintf("the check still runs on %s%s", m.checking(r).Agree("node ", "nodes "), m.checking(r))
	case m.stage == joining:
		absent := m.Absent()
		who := absent.Agree("node ", "nodes ") + absent.String()
		if m.external() {
			who = absent.Named()
		}
		return fmt.Sprintf("%s of %d %s not joined", who, m.spec.Nodes, absent.Agree("has", "have"))
	case r.phase == recovering && r.Kind == job.Program:
		late := r.at(outside, inside, raising, starting, doomed)
		return fmt.Sprintf("%s %s not come to the recoverable function", late.Named(), late.Agree("has", "have"))
	case r.stoppable() && r.phase != settling && len(r.unready) > 0:
		unready := r.unreadyRanks()
		return fmt.Sprintf("%s %s still starting", unready.Named(), unready.Agree("is", "are"))
	}
	return ""
}
