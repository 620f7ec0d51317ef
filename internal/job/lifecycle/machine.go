package job

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"
)

type phase int

const (
	joining  phase = iota // agents are still to come
	idle                  // between attempts
	running               //
	settling              // a rank has failed, but the first cause may be yet to show
	stopping              // the ranks were told to end
	clearing              // they have; their leftovers and output are being dealt with
	ended
)

const (
	// settleTime is how long a rank that may be the first cause gets to end by itself, with its own status.
	settleTime = 2 * time.Second
	// killTime is how long SIGKILL may take. Freeing a GPU can be slow; a process in a dead mount never goes.
	killTime = time.Minute
	// mergeTime: engines signal every agent, so repeats this close are one signal.
	mergeTime = time.Second
)

// Machine decides a job's life. Feed it events with Step, carry out the actions that come back, and send a Tick
// when Deadline comes.
type Machine struct {
	spec    Spec
	now     time.Time
	actions []Action

	phase   phase
	nodes   map[int]Node // those that joined and are not lost
	plan    Plan
	attempt int // -1 before the first
	ranks   *evidence
	unready map[int]bool // workers that are still starting
	dirty   map[int]bool // nodes that have yet to clear

	driverRuns bool // or its epilogue does
	inEpilogue bool
	cause      *Verdict // why the attempt ends, if for no rank's failure: a hang, or the loss of a node that can be spared
	wantStart  bool
	draining   bool
	broken     *Verdict // why the pool is broken
	outcome    *Verdict // why the job ends, once that is decided
	final      bool     // the attempt that is ending is the last
	lostOutput string
	signalled  map[syscall.Signal]time.Time

	// Deadlines; zero when not set.
	lastCall, startBy, settleBy, drainBy, epilogueBy, killAt, giveUpAt time.Time
}

// NewMachine returns a machine that waits for spec.Nodes agents.
func NewMachine(spec Spec, now time.Time) *Machine {
	return &Machine{
		spec:      spec,
		nodes:     map[int]Node{},
		attempt:   -1,
		ranks:     newEvidence(0),
		signalled: map[syscall.Signal]time.Time{},
		startBy:   now.Add(spec.StartTimeout),
	}
}

// Step takes one event, which the leader learnt of at now, and returns what to do about it.
func (m *Machine) Step(now time.Time, event Event) []Action {
	if m.phase == ended {
		return nil
	}
	m.now, m.actions = now, nil
	switch e := event.(type) {
	case Joined:
		if m.nodes[e.Node.Index] = e.Node; len(m.nodes) == m.spec.MinNodes {
			m.lastCall = now.Add(m.spec.LastCall)
		}
	case Lost:
		m.lost(e)
	case Exited:
		m.exited(e.Exit)
	case Raised:
		m.ranks.raised[e.Rank] = now
	case Needed:
		if m.phase == running && m.spec.Mode == Run {
			m.ranks.need(e.Rank)
			m.settle()
		}
	case Cleared:
		delete(m.dirty, e.Node)
		for _, exit := range e.Exits {
			m.ranks.amend(exit, now)
		}
	case Signalled:
		m.gotSignal(e)
	case Failed:
		if m.failedAlready() {
			m.final = true
		} else {
			m.fail(Verdict{ExitCode: e.ExitCode, Reason: e.Reason, Lines: []string{e.Message}})
		}
	case OutputLost:
		m.lostOutput = e.Message
		m.do(Notice{[]string{e.Message}})
	case Hung:
		m.hung(e.Verdict)
	case Opened:
		m.wantStart = true
		if m.phase == running {
			m.stop(Dismiss{}, m.spec.FailGrace)
		}
	case Ready:
		m.ready(e.Rank)
	case Drained:
		m.draining, m.drainBy = false, time.Time{}
	case StopAsked:
		m.stopAsked(e.Now)
	case Tick:
		m.tick()
	}
	for before := phase(-1); before != m.phase; {
		before = m.phase
		m.advance()
	}
	return m.actions
}

func (m *Machine) do(action Action) { m.actions = append(m.actions, action) }

// advance moves to the next phase if the present one is complete.
func (m *Machine) advance() {
	switch m.phase {
	case joining:
		if m.outcome != nil {
			m.end()
		} else if len(m.nodes) == m.spec.Nodes {
			m.begin()
		}
	case idle:
		switch {
		case m.inEpilogue && !m.driverRuns:
			m.decide(Verdict{Reason: ReasonOK})
			m.end()
		case m.outcome != nil && !m.driverRuns:
			m.end()
		case m.wantStart && !m.final:
			m.start()
		}
	case running:
		if m.ranks.live == 0 {
			m.phase = stopping
		} else if m.outcome != nil && m.spec.Mode.Pool() && !m.driverRuns && !m.draining {
			m.stop(Dismiss{}, m.spec.FailGrace)
		}
	case settling:
		if m.ranks.live == 0 || m.settleBy.IsZero() || m.ranks.conclusive() || m.spec.Mode.Pool() && m.ranks.provenFailure() {
			if m.spec.Mode.Pool() {
				m.breakPool(m.ranks.verdict(m.plan))
			} else if m.driverRuns {
				m.final = true
				m.stopDriver(syscall.SIGTERM, m.spec.FailGrace)
			}
			m.stop(Signal{Signal: syscall.SIGTERM}, m.spec.FailGrace)
		}
	case stopping:
		if m.ranks.live == 0 {
			m.clear()
		}
	case clearing:
		if len(m.dirty) == 0 {
			m.attemptOver()
		}
	}
}

func (m *Machine) begin() {
	m.startBy, m.lastCall = time.Time{}, time.Time{}
	if !m.makePlan() {
		m.end()
		return
	}
	m.phase = idle
	m.wantStart = m.wantStart || !m.spec.Mode.Pool() || !m.spec.Program.IsZero()
	if !m.spec.Driver.IsZero() {
		m.driverRuns = true
		m.do(StartDriver{})
	}
}

func (m *Machine) makePlan() bool {
	plan, err := NewPlan(m.spec, slices.SortedFunc(maps.Values(m.nodes), func(a, b Node) int {
		if m.spec.ByName {
			return cmp.Or(naturalOrder(a.Host, b.Host), a.Index-b.Index)
		}
		return a.Index - b.Index
	}))
	if err != nil {
		m.decide(Failure(ExitUsage, err))
		return false
	}
	m.plan = plan
	m.do(Planned{plan})
	return true
}

func (m *Machine) start() {
	m.attempt++
	m.phase, m.wantStart, m.broken, m.ranks = running, false, nil, newEvidence(m.plan.Size)
	if m.spec.Mode.Pool() {
		m.unready = map[int]bool{}
		for rank := range m.plan.Size {
			m.unready[rank] = true
		}
		m.startBy = m.now.Add(m.spec.StartTimeout)
	}
	m.do(Start{m.attempt})
}

// decide settles why the job ends. The first cause stands.
func (m *Machine) decide(v Verdict) {
	if m.outcome == nil {
		m.outcome = &v
	}
}

// failedAlready reports whether the attempt is ending for a cause of its own, which what befalls it later must not hide.
func (m *Machine) failedAlready() bool {
	return m.spec.Mode == Run && (m.ranks.provenFailure() || m.timedOut())
}

func (m *Machine) timedOut() bool { return m.cause != nil && m.cause.Reason == ReasonTimeout }

// fail ends the job for a cause that is no rank's.
func (m *Machine) fail(v Verdict) {
	m.cutShort(v)
	m.decide(v)
	m.final = true
	if m.spec.Mode.Pool() {
		m.do(Broken{v})
	}
	if m.driverRuns {
		m.stopDriver(syscall.SIGTERM, m.spec.FailGrace)
	}
	m.stop(Signal{Signal: syscall.SIGTERM}, m.spec.FailGrace)
}

// cutShort takes back a driver's success if tasks that it left behind are lost, since it is not there to be told.
func (m *Machine) cutShort(cause Verdict) {
	if m.spec.Mode == Drive && m.draining && m.outcome.ExitCode == 0 {
		m.outcome = &cause
	}
}

func (m *Machine) breakPool(cause Verdict) {
	m.broken = &cause
	m.cutShort(cause)
	if m.spec.Mode == Serve && len(m.unready) > 0 && m.attempt == 0 && !m.spec.Program.IsZero() {
		m.decide(cause) // the user's own worker command has never worked
	}
	m.do(Broken{cause})
}

func (m *Machine) settle() {
	m.phase, m.startBy = settling, time.Time{}
	m.settleBy = m.now.Add(min(settleTime, m.spec.FailGrace))
}

func (m *Machine) drain(by time.Time) {
	m.draining, m.drainBy = true, by
	m.do(Drain{})
}

// stop tells the ranks to end, if they run and have not been told.
func (m *Machine) stop(how Action, grace time.Duration) {
	if m.phase != running && m.phase != settling {
		return
	}
	m.phase, m.startBy, m.settleBy = stopping, time.Time{}, time.Time{}
	if m.ranks.live > 0 {
		m.killWithin(grace)
		m.do(how)
	}
}

func (m *Machine) stopDriver(signal syscall.Signal, grace time.Duration) {
	m.killWithin(grace)
	m.do(Signal{Signal: signal, Driver: true})
}

func (m *Machine) killWithin(grace time.Duration) {
	if at := m.now.Add(grace); m.killAt.IsZero() || at.Before(m.killAt) {
		m.killAt = at
	}
}

// kill ends the grace: for the ranks, and for the driver too if the job is ending.
func (m *Machine) kill() {
	m.killAt, m.giveUpAt = time.Time{}, m.now.Add(killTime)
	if m.driverRuns && (m.outcome != nil || m.final) {
		m.do(Signal{Signal: syscall.SIGKILL, Driver: true})
	}
	if m.phase == running || m.phase == settling {
		m.phase, m.startBy, m.settleBy = stopping, time.Time{}, time.Time{}
	}
	if m.phase == stopping || m.phase == clearing {
		m.do(Signal{Signal: syscall.SIGKILL})
	}
}

func (m *Machine) clear() {
	m.phase, m.dirty = clearing, map[int]bool{}
	for index := range m.nodes {
		m.dirty[index] = true
	}
	m.do(Clear{LastWords: m.ranks.troubled()})
}

func (m *Machine) attemptOver() {
	m.phase = idle
	if m.outcome != nil {
		return
	}
	if !m.final {
		m.killAt, m.giveUpAt = time.Time{}, time.Time{}
	}
	if m.spec.Mode.Pool() {
		if len(m.ranks.late) > 0 {
			m.breakPool(m.ranks.lateVerdict(m.plan, m.spec.StartTimeout))
		}
		return
	}
	v := m.ranks.verdict(m.plan)
	if m.timedOut() || m.cause != nil && !m.ranks.provenFailure() {
		v = *m.cause
	}
	if v.ExitCode == 0 && m.driverRuns { // the epilogue has the last word
		return
	}
	if v.ExitCode == 0 || m.final || m.attempt >= m.spec.MaxRestarts {
		m.decide(v)
		return
	}
	m.cause, m.wantStart = nil, len(m.nodes) == len(m.plan.Shares) || m.makePlan()
	m.do(Notice{append(v.Lines, fmt.Sprintf("restarting (%d of %d)", m.attempt+1, m.spec.MaxRestarts))})
}

func (m *Machine) end() {
	v := *m.outcome
	if v.ExitCode == 0 && m.lostOutput != "" {
		v = Verdict{ExitCode: ExitInternal, Reason: ReasonInternal, Lines: []string{
			"the job succeeded, but some of its output is lost: " + m.lostOutput,
		}}
	}
	v.Ranks = m.ranks.outcomes(m.plan)
	*m = Machine{spec: m.spec, phase: ended, actions: append(m.actions, End{v})}
}
