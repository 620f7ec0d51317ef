package lifecycle

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

// What the loss of a node means to the job, and to each gang that has ranks there.

// mayLoseRanks reports whether a gang can go on with some ranks elsewhere. A recovery under way, or a restart that is
// due, has been paid for.
func (r *role) mayLoseRanks() bool {
	return r.Kind == job.Workers || r.phase == recovering || r.wanted || r.hasBudget()
}

// runsOn returns the share of the present attempt that is on a node.
func (r *role) runsOn(n job.Node) (job.Share, bool) {
	share, has := r.view.On(n.Index)
	return share, has && share.Node == n && r.phase != idle
}

func (m *Machine) lost(e job.Lost) {
	n := m.nodes[e.Node]
	switch {
	case n == nil:
		return
	case m.external():
		m.left(job.Exit{Process: job.Process{Role: m.gangs[0].Name, Rank: e.Node}, Lost: true})
		return
	}
	delete(m.nodes, e.Node)
	for _, r := range m.roles {
		delete(r.uncleared, e.Node)
		if share, runs := r.runsOn(n.Node); runs && r.Kind == job.Sidecar {
			r.evidence.Add(job.Exit{Process: r.view.Process(share.First), Lost: true}, m.now)
		} else if runs && r.Kind == job.Spawned { // its parent has a share there too, and so is hit
			m.loseRanks(r, share, job.Verdict{})
		}
	}
	if m.stage == joining { // it may come again, as a Pod does
		m.do(job.Notice{Lines: []string{fmt.Sprintf("node %d (%s) left before the job began: %s", n.Index, n.Host, e.Why)}})
		return
	}

	hit, at, mayBeSucceeded := m.gangsOn(e.Node), m.shareOn(e.Node), m.Succession().Term > 0
	causes, failedBefore := map[*role]job.Verdict{}, map[*role]bool{}
	for _, r := range hit {
		share, _ := r.plan.On(e.Node)
		causes[r], failedBefore[r] = diagnose.NodeLost(r.view, share, e.Why).Of(r.Name), r.failed() || m.ending()
	}
	// The job's verdict is that of the first gang that cannot go on.
	v, stranded := diagnose.NodeLost(job.View{}, job.Share{Node: n.Node}, e.Why), slices.IndexFunc(hit, func(r *role) bool { return !r.mayLoseRanks() })
	if len(hit) > 0 {
		v = causes[hit[max(stranded, 0)]]
	}
	hasSpare := len(hit) > 0 && m.spareFor(m.plan.Shares[at]) != nil
	replaceable := len(hit) > 0 && stranded < 0 && !m.ending() && (hasSpare || m.spec.ReplaceTimeout > 0)
	elastic := m.spec.MinNodes > 0 && len(m.nodes) >= m.spec.MinNodes && stranded < 0
	for _, r := range hit {
		if !replaceable {
			r.obstacle = "a node is lost"
		}
		if share, runs := r.runsOn(n.Node); runs {
			m.loseRanks(r, share, causes[r])
		}
	}
	outvoted, stranding := m.quorum.lose(m.now, m.lossWindow(e)) && m.spec.FailsOver(), len(hit) > 0 && !replaceable && !elastic
	if outvoted && !stranding {
		v.Lines = append(v.Lines, "more than half of the nodes are lost, and may go on without this one")
	}
	// A rank's failure that is under way is no verdict then, as the others may have restarted after it.
	if outvoted && mayBeSucceeded && slices.ContainsFunc(m.gangs, func(r *role) bool {
		return r.failed() && (r.cause == nil || r.cause.Reason != job.ReasonNodeLost)
	}) {
		m.decide(v)
	}
	switch {
	case outvoted || stranding:
		m.fail(v)
		return
	case len(hit) == 0:
		m.do(job.Notice{Lines: v.Lines})
	}
	for _, r := range hit {
		if told := m.goOnWithout(r, causes[r], failedBefore[r], replaceable); !told && (hasSpare || elastic) {
			m.do(job.Notice{Lines: causes[r].Lines})
		}
	}
	if replaceable {
		m.vacate(at, v)
	}
}

// goOnWithout has a gang that has lost ranks recover or restart. It reports whether that will tell the user the cause.
func (m *Machine) goOnWithout(r *role, cause job.Verdict, failedBefore, replaceable bool) (told bool) {
	switch {
	case r.phase == recovering && !replaceable:
		r.failBy(cause)
		m.stop(r, syscall.SIGTERM)
		return !failedBefore
	case failedBefore || r.phase == idle || r.phase == recovering:
		return false
	case r.Kind == job.Workers && r.stoppable() && (len(r.unready) > 0 || r.obstacle != ""):
		m.breakPool(r, cause)
		m.stop(r, syscall.SIGTERM)
	case r.Kind == job.Workers:
	case r.stoppable() && m.canRecover(r):
		m.becomeRecovering(r, cause, nil)
	default:
		r.failBy(cause)
		m.stop(r, syscall.SIGTERM)
	}
	return true
}

// loseRanks notes the end of the ranks of a share, of which no more will be heard.
func (m *Machine) loseRanks(r *role, share job.Share, cause job.Verdict) {
	for _, rank := range share.Ranks() {
		exit := job.Exit{Process: r.view.Process(rank), Lost: true}
		if !m.noteExit(r, &exit) {
			continue
		}
		cause.Culprit = &exit
		if r.outlives(exit) {
			m.workerDied(r, cause)
		} else if r.phase == recovering {
			m.alsoReplace(r, rank)
		}
		r.calls.forget(rank)
	}
}
