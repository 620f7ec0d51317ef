package lifecycle

import (
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

type phase string

const (
	idle       phase = "idle"       // before, between and after attempts
	running    phase = "running"    //
	settling   phase = "settling"   // a process has failed, but the first cause may be yet to show
	recovering phase = "recovering" // the dead are being replaced, while the others stay
	stopping   phase = "stopping"   // the processes were told to end
	clearing   phase = "clearing"   // they have; their leftovers and output are being dealt with
)

const (
	// settleTime is how long a rank that may be the first cause gets to end by itself, with its own status.
	settleTime = 2 * time.Second
	// inspectTime is how long the other ranks are left alone while they are looked at.
	inspectTime = 5 * time.Second
	// killTime is how long SIGKILL may take. Freeing a GPU can be slow; a process in a dead mount never goes.
	killTime = time.Minute
)

// role is all that is known of one role's present attempt.
type role struct {
	job.Role
	first    int      // of its ranks, among those of all gangs
	plan     job.Plan // of its next attempt
	phase    phase
	view     job.View
	evidence *diagnose.Evidence
	target   int  // the attempt that it is in or, in a recovery, on its way to
	free     int  // attempts that have cost no restart
	growing  bool // it is being stopped in order to start on more nodes
	wanted   bool // it is to start, as soon as it is idle
	finished bool // it has succeeded
	recorded int  // the latest attempt that has a verdict

	blamed job.Node // that had the latest culprit
	blames int      // and how many in a row

	// cause is why the attempt ends, if the exits will not show that: a hang, or the loss of a node that can be
	// spared. For a pool, it is why that is broken.
	cause     *job.Verdict
	unready   map[int]bool // workers that are still starting
	late      job.RankSet  // those that were when their time ran out
	draining  bool
	uncleared map[int]bool // nodes

	calls      calls
	obstacle   string // to replacing ranks one by one
	whyRestart string // why that was not done, though the program could expect it

	// Deadlines; zero when not set.
	readyBy, settleBy, causeBy, inspectBy, explainBy, backBy, drainBy, killAt, giveUpAt time.Time
}

func newRole(spec job.Role, first int) *role {
	view := job.View{Role: spec.Name, Attempt: -1}
	startsLater := spec.Kind == job.Sidecar || spec.After != "" || spec.Kind == job.Workers && spec.Command.IsZero()
	return &role{Role: spec, first: first, phase: idle, view: view, target: -1, recorded: -1, evidence: diagnose.NewEvidence(view), wanted: !startsLater}
}

// stoppable reports whether the role has processes that have not been told to end.
func (r *role) stoppable() bool {
	return r.phase == running || r.phase == settling || r.phase == recovering
}

// failed reports whether the attempt is ending for a cause of its own, which what befalls it later must not hide. A
// pool's failure is its clients' business, and that of a sidecar or a spawned gang is its gang's.
func (r *role) failed() bool {
	return r.phase != idle && r.answersForItself() && (r.evidence.Proven() || r.cause != nil)
}

func (r *role) answersForItself() bool {
	return r.Kind != job.Workers && r.Kind != job.Sidecar && r.Kind != job.Spawned
}

// spent is how many restarts have been used up.
func (r *role) spent() int { return r.target - r.free }

func (r *role) hasBudget() bool { return r.spent() < r.MaxRestarts }

// mayRestart reports whether a failure of the present attempt leaves the job running. A recovery that never began has paid.
func (r *role) mayRestart() bool { return r.hasBudget() || r.target != r.view.Attempt }

// verdict names the first cause of the attempt's end.
func (r *role) verdict() job.Verdict {
	if r.cause != nil && r.Kind != job.Workers {
		return *r.cause
	}
	return r.evidence.Verdict().Of(r.Name)
}

// failBy notes why the attempt ends, where the exits will not show that.
func (r *role) failBy(cause job.Verdict) { r.cause = new(cause.Of(r.Name)) }

func (r *role) unreadyRanks() job.RankSet { return slices.Sorted(maps.Keys(r.unready)) }

// advanceRole moves a role to its next phase if the present one is complete.
func (m *Machine) advanceRole(r *role) {
	switch r.phase {
	case idle:
		if r.wanted && !m.ending() && r.IsGang() && m.spec.MinNodes > 0 && !m.planIsWhole() {
			m.makePlan()
		}
		if r.wanted && !m.ending() && (!r.IsGang() || m.hostsReady(r, nil)) {
			m.becomeRunning(r)
		}
	case running:
		switch {
		case r.evidence.Live() == 0 && len(m.spawnedBy(r)) == 0:
			m.becomeClearing(r)
		case r.Kind == job.Spawned:
			if m.parentOf(r).phase == clearing { // dismissed workers may have needed it up to their end
				m.stop(r, syscall.SIGTERM)
			}
		case r.Kind == job.Sidecar && m.role(r.Serves).phase == clearing:
			m.kill(r)
		case r.IsGang() && m.ending() && !m.driven() && !m.draining() && m.shutdownBy.IsZero():
			m.dismiss(r)
		case r.Kind == job.Program:
			m.advanceCalls(r)
		}
	case recovering:
		if m.ending() && !m.driven() && !m.draining() {
			m.dismiss(r)
		} else {
			m.advanceRecovery(r)
		}
	case settling:
		// A pool's clients wait for the news, and one that has asked for a restart wants none.
		enough := r.Kind == job.Workers && (r.evidence.Proven() || r.wanted)
		if r.inspectBy.IsZero() && !m.awaitsCause(r) && (m.live(r) == 0 || r.settleBy.IsZero() || r.evidence.Conclusive() || enough) {
			m.settled(r)
		}
	case stopping:
		if r.evidence.Live() == 0 {
			m.becomeClearing(r)
		}
	case clearing:
		sidecars := slices.ContainsFunc(m.active(job.Sidecar), func(s *role) bool { return s.Serves == r.Name })
		if len(r.uncleared) == 0 && !sidecars && len(m.spawnedBy(r)) == 0 {
			m.becomeIdle(r)
		}
	}
}

func (m *Machine) become(r *role, next phase) {
	r.phase = next
	r.readyBy, r.settleBy, r.causeBy, r.explainBy, r.backBy = time.Time{}, time.Time{}, time.Time{}, time.Time{}, time.Time{}
	m.changed = true
	m.log.Debug("role", "name", r.Name, "attempt", r.view.Attempt, "phase", next)
}

func (m *Machine) becomeRunning(r *role) {
	switch r.Kind {
	case job.Driver:
		r.plan = job.Single(m.nodes[0].Node)
	case job.Sidecar:
		r.plan = job.Single(m.role(r.Serves).plan.ShareOf(0).Node)
	}
	r.view = job.NewView(r.Name, max(r.view.Attempt+1, r.target), r.plan)
	r.target, r.growing = r.view.Attempt, false
	r.evidence, r.wanted, r.cause, r.late = diagnose.NewEvidence(r.view), false, nil, nil
	r.calls, r.obstacle, r.whyRestart = calls{}, "", ""
	m.become(r, running)
	if r.Kind == job.Workers {
		m.awaitWorkers(r)
	}
	if r.ShutdownTimeout > 0 {
		m.shutdownBy = m.now.Add(r.ShutdownTimeout)
	}
	m.do(job.Start{View: r.view})
	for _, sidecar := range m.roles {
		if sidecar.Kind == job.Sidecar && sidecar.Serves == r.Name {
			r.obstacle = "the ranks depend on the " + sidecar.Name
			m.becomeRunning(sidecar)
		}
	}
}

func (m *Machine) becomeSettling(r *role) {
	m.become(r, settling)
	r.settleBy = m.now.Add(min(settleTime, m.spec.FailGrace))
	if len(m.gangs) > 1 {
		r.causeBy = m.now.Add(m.spec.FailGrace)
	}
}

// settled acts on the failure of a gang.
func (m *Machine) settled(r *role) {
	if m.canRecover(r) {
		m.becomeRecovering(r, r.verdict(), nil)
		return
	}
	if r.Kind == job.Workers {
		m.breakPool(r, r.verdict())
	} else if m.servesDriver(r) || len(m.gangs) > 1 && !r.mayRestart() { // a driver cannot follow its ranks into another attempt
		m.windDown()
	}
	m.stop(r, syscall.SIGTERM)
}

func (m *Machine) servesDriver(r *role) bool { return r.Serves != "" && m.driven() }

// windDown brings the job to its end: the drivers are stopped, and after them the gangs.
func (m *Machine) windDown() {
	m.finalize()
	for _, driver := range m.active(job.Driver) {
		m.stop(driver, syscall.SIGTERM)
	}
}

// becomeStopping returns the grace that the role's processes have, and whether any is there to be told. After a signal
// to muster they have what is left of that grace, however else they come to be stopped.
func (m *Machine) becomeStopping(r *role) (grace time.Duration, tell bool) {
	if !r.stoppable() {
		return 0, false
	}
	m.become(r, stopping)
	if r.calls.positions != nil {
		m.release(r, r.at(returned, failed, entering), false)
	}
	if r.killAt.IsZero() {
		r.killAt = m.now.Add(m.spec.FailGrace)
	}
	return r.killAt.Sub(m.now), r.evidence.Live() > 0
}

// stop signals a role's processes to end, and those that they have spawned, unless they have been told.
func (m *Machine) stop(r *role, signal syscall.Signal) {
	if grace, tell := m.becomeStopping(r); tell {
		m.do(job.Signal{Role: r.Name, Signal: signal, Grace: grace})
	}
	for _, spawned := range m.spawnedBy(r) {
		m.stop(spawned, signal)
	}
}

// dismiss stops a gang that has done nothing wrong, but is no longer needed.
func (m *Machine) dismiss(r *role) {
	if r.Kind != job.Workers {
		m.stop(r, syscall.SIGTERM)
	} else if grace, tell := m.becomeStopping(r); tell {
		m.do(job.Dismiss{Role: r.Name, Grace: grace})
	}
}

// kill ends a role's grace.
func (m *Machine) kill(r *role) {
	if r.phase == idle || !r.giveUpAt.IsZero() {
		return
	}
	m.becomeStopping(r)
	r.killAt, r.giveUpAt = time.Time{}, m.now.Add(killTime)
	m.do(job.Signal{Role: r.Name, Signal: syscall.SIGKILL})
}

func (m *Machine) becomeClearing(r *role) {
	m.become(r, clearing)
	r.uncleared = map[int]bool{}
	for _, share := range r.view.Shares {
		if m.nodes[share.Node.Index] != nil {
			r.uncleared[share.Node.Index] = true
		}
	}
	m.do(job.Clear{Role: r.Name, LastWords: m.parentOf(r).evidence.Troubled() || r.late != nil})
}

func (m *Machine) becomeIdle(r *role) {
	m.become(r, idle)
	r.killAt, r.giveUpAt = time.Time{}, time.Time{}
	switch r.Kind {
	case job.Program:
		m.programEnded(r)
	case job.Workers:
		m.workersEnded(r)
	case job.Driver:
		m.driverEnded(r)
	case job.Spawned:
		m.spawnedEnded(r)
	}
}
