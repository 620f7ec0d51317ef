package lifecycle

import (
	"slices"
	"syscall"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

// A pool's workers start when a client asks, and a dead one is replaced only when a client asks.

func (m *Machine) opened(r *role) {
	if m.outcome != nil { // no workers will start, and the client may need its grace for other things
		m.do(job.Broken{Role: r.Name, Cause: *m.outcome})
		return
	}
	r.wanted = true
	if r.phase == running || r.phase == recovering {
		m.dismiss(r)
	}
}

// awaitWorkers gives every worker the start timeout to say that it is ready.
func (m *Machine) awaitWorkers(r *role) {
	r.unready, r.readyBy = map[int]bool{}, m.now.Add(m.spec.StartTimeout)
	for rank := range r.view.Size {
		r.unready[rank] = true
	}
}

func (m *Machine) ready(r *role, rank int) {
	if r.phase != running && r.phase != recovering || !r.unready[rank] {
		return
	}
	delete(r.unready, rank)
	if len(r.unready) > 0 {
		return
	}
	if r.phase == recovering {
		m.do(job.Resume{Role: r.Name})
	}
	m.become(r, running)
	m.do(job.Serving{Role: r.Name})
}

// outlives reports whether a pool's other workers go on after this one has died.
func (r *role) outlives(exit job.Exit) bool {
	serving := r.phase == running && len(r.unready) == 0 && r.obstacle == ""
	return r.Kind == job.Workers && exit.Role == r.Name && (serving || r.phase == recovering)
}

func (m *Machine) workerDied(r *role, cause job.Verdict) {
	exit := *cause.Culprit
	r.evidence.Need(exit.Process)
	if r.cause == nil {
		r.cause = &cause
		m.record(r, cause)
	}
	m.revokeSuccess(cause)
	m.do(job.Died{Role: r.Name, Cause: cause})
	if !m.ending() && !m.driven() && !exit.Stopped && (!exit.Lost || exit.Rank == r.view.ShareOf(exit.Rank).First) { // else its driver tells the user
		m.do(job.Notice{Lines: append(slices.Clip(cause.Lines), "the pool is broken until a client restarts it, or repairs it")})
	}
	m.ready(r, exit.Rank) // a repair does not wait for it
}

func (m *Machine) repair(r *role) {
	if m.outcome != nil || r.phase != running || r.obstacle != "" { // nobody can be kept
		m.opened(r)
		return
	}
	if r.cause != nil {
		r.cause.Replaced = r.evidence.Ended()
		m.record(r, *r.cause)
	}
	m.become(r, recovering)
	r.target = r.view.Attempt + 1
}

// startTimedOut acts on ranks that are not ready in time.
func (m *Machine) startTimedOut(r *role) {
	switch {
	case r.Kind == job.Program:
		r.failBy(diagnose.NotBack(r.at(outside, inside, raising, starting, doomed), m.spec.StartTimeout))
		m.stop(r, syscall.SIGTERM)
	case r.phase == recovering:
		m.doom(r, r.unreadyRanks())
	default:
		r.late = r.unreadyRanks()
		m.stop(r, syscall.SIGTERM)
	}
}

func (m *Machine) workersEnded(r *role) {
	if r.late != nil && m.outcome == nil {
		m.breakPool(r, r.evidence.LateVerdict(r.late, m.spec.StartTimeout).Of(r.Name))
	}
}

func (m *Machine) breakPool(r *role, cause job.Verdict) {
	r.cause = &cause
	m.record(r, cause)
	if r.wanted { // the client that has asked for fresh workers must not hear of the old ones
		return
	}
	m.revokeSuccess(cause)
	if len(r.unready) > 0 && r.view.Attempt == 0 && !r.Command.IsZero() && !m.driven() {
		m.decide(cause) // the user's own worker command has never worked
	}
	m.do(job.Broken{Role: r.Name, Cause: cause})
	if !m.ending() && !m.driven() && len(r.unready) == 0 {
		m.do(job.Notice{Lines: append(slices.Clip(cause.Lines), "the pool is broken until a client restarts it")})
	}
}

// Obstacle says why a gang's ranks cannot be replaced one by one, if they cannot.
func (m *Machine) Obstacle(gang string) string { return m.role(gang).obstacle }
