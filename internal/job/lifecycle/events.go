package lifecycle

import (
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

func (m *Machine) handle(event job.Event) {
	switch e := event.(type) {
	case job.Joined:
		m.joined(e.Node)
	case job.Checked:
		m.checked(e)
	case job.Lost:
		m.lost(e)
	case job.Exited:
		m.exited(e.Exit)
	case job.Raised:
		if r := m.member(e.Process); r != nil {
			r.evidence.Raised(e.Process, m.now)
		}
	case job.Needed:
		if r := m.member(e.Process); r != nil && r.phase == running && r.Kind == job.Program {
			r.evidence.Need(e.Process)
			m.becomeSettling(r)
		}
	case job.Inspecting:
		if r := m.member(e.Process); r != nil && (r.phase == running || r.phase == settling) {
			r.inspectBy = m.now.Add(min(inspectTime, m.spec.FailGrace))
		}
	case job.Inspected:
		if r := m.member(e.Process); r != nil {
			r.inspectBy = time.Time{}
			r.evidence.Inspected(e.Holdup)
		}
	case job.Cleared:
		m.cleared(e)
	case job.Signalled:
		m.gotSignal(e)
	case job.Failed:
		m.fail(job.Verdict{ExitCode: e.ExitCode, Reason: e.Reason, Lines: []string{e.Message}})
	case job.OutputLost:
		m.lostOutput = e.Message
		m.do(job.Notice{Lines: []string{e.Message}})
	case job.Hung:
		m.hung(m.role(e.Role), e.Verdict.Of(e.Role))
	case job.Opened:
		m.opened(m.role(e.Role))
	case job.Ready:
		if r := m.member(e.Process); r != nil {
			m.ready(r, e.Process.Rank)
		}
	case job.Entering:
		m.entering(e.Process)
	case job.Leaving:
		m.leaving(e)
	case job.Obstacle:
		m.role(e.Role).obstacle = e.Why
	case job.Evict:
		m.doom(m.role(e.Role), e.Ranks)
	case job.Repair:
		m.repair(m.role(e.Role))
	case job.Drained:
		m.role(e.Role).stopDraining()
	case job.Spawning:
		m.spawn(e)
	case job.StopAsked:
		m.stopAsked(e.Now)
	case job.Tick:
		m.tick()
	}
}

func (m *Machine) exited(exit job.Exit) {
	if m.external() {
		m.left(exit)
		return
	}
	r := m.member(exit.Process)
	if r == nil || !m.noteExit(r, &exit) {
		return
	}
	if r.Kind == job.Sidecar && exit.Failed() && !exit.Stopped { // that is the gang's failure
		r = m.role(r.Serves)
		r.evidence.Add(exit, m.now)
	}
	if exit.Unfinalized {
		r.obstacle = job.InMPIWorld
	}
	switch {
	case r.Kind == job.Spawned:
		m.spawnedExited(r, exit)
	case r.outlives(exit):
		m.workerDied(r, diagnose.Death(exit).Of(r.Name))
	case r.phase == recovering:
		m.diedInRecovery(r, exit)
	case r.IsGang() && r.phase == running:
		m.rankExited(r, exit)
	}
}

func (m *Machine) rankExited(r *role, exit job.Exit) {
	r.calls.forget(exit.Rank)
	serves := r.Kind == job.Workers || m.servesDriver(r) && m.shutdownBy.IsZero()
	desertsMPI := exit.Unfinalized && !exit.Failed() && m.live(r) > 0 // its peers would wait for ever
	if serves || desertsMPI {
		r.evidence.Need(exit.Process)
	}
	if serves || desertsMPI || exit.Failed() {
		m.becomeSettling(r)
	}
}

// noteExit completes the exit of a member, and reports whether it is news.
func (m *Machine) noteExit(r *role, exit *job.Exit) bool {
	exit.Host = r.view.ShareOf(exit.Rank).Node.Host
	news := r.evidence.Add(*exit, m.now)
	if news && r.IsGang() {
		m.do(job.Gone{Exit: *exit})
	}
	return news
}

// left handles the departure of an external rank. The others go on, unless it is the one that runs the leader.
func (m *Machine) left(exit job.Exit) {
	if m.stage == joining { // it may come again
		delete(m.nodes, exit.Rank)
	} else if r := m.member(exit.Process); r != nil {
		m.noteExit(r, &exit)
	}
	if exit.Rank == 0 {
		m.decide(job.Verdict{Reason: job.ReasonOK, Culprit: &job.Exit{}, Lines: []string{"lost rank 0, which hosted the meeting point and has left"}})
		m.becomeEnded()
	}
}

func (m *Machine) cleared(e job.Cleared) {
	r := m.role(e.Role)
	if r == nil || r.phase != clearing {
		return
	}
	delete(r.uncleared, e.Node)
	for _, exit := range e.Exits {
		r.evidence.Amend(exit, m.now)
		switch r.Kind {
		case job.Sidecar:
			m.role(r.Serves).evidence.Amend(exit, m.now)
		case job.Spawned:
			m.parentOf(r).evidence.Amend(exit, m.now)
		}
	}
}

func (m *Machine) hung(r *role, v job.Verdict) {
	if r.phase != running {
		return
	}
	m.do(job.Notice{Lines: v.Stacks})
	if r.Kind == job.Workers || m.servesDriver(r) {
		m.fail(v)
		return
	}
	if recoverable := m.canRecover(r); recoverable && v.Culprit != nil {
		m.becomeRecovering(r, v, job.RankSet{v.Culprit.Rank})
		return
	} else if recoverable {
		r.whyRestart = "no single rank holds up the others"
	}
	r.cause = &v
	if len(m.gangs) > 1 && !r.mayRestart() { // or another role's later failure could become the verdict
		m.windDown()
	}
	m.stop(r, syscall.SIGTERM)
}

// fail ends the job for a cause that no restart would mend. A role's failure that came first remains the verdict.
func (m *Machine) fail(v job.Verdict) {
	m.replaceBy = time.Time{}
	if !slices.ContainsFunc(m.roles, (*role).failed) {
		m.revokeSuccess(v)
		m.decide(v)
	}
	m.finalize()
	for _, r := range m.pools() {
		m.do(job.Broken{Role: r.Name, Cause: v})
	}
	for _, r := range slices.Backward(m.roles) {
		// One that has failed is on its way, and its culprit may yet end with a status of its own.
		if r.Kind != job.Sidecar && r.Kind != job.Spawned && !r.failed() {
			m.stop(r, syscall.SIGTERM)
		}
	}
}
