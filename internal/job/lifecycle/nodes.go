package lifecycle

import (
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/job"
)

// Nodes come and go, while the plan's shares stay. A share whose node is lost or unfit is vacant until a spare takes it,
// which is any node that has none. No process starts on a share that is vacant, or whose node has yet to pass its check.

const (
	// spareLastCall is how long the nodes that are meant to have ranks may lag behind the spares.
	spareLastCall = 2 * time.Second
	// mostBlames: a node whose ranks are the culprit this many times in a row gives way to a spare.
	mostBlames = 2
)

// node is all that is known of an agent that has joined, and is not lost.
type node struct {
	job.Node
	check   checkState
	retired bool // it gets no ranks again
	standby bool // it has been told that it is a spare
}

type checkState int

const (
	unchecked checkState = iota
	checking
	passed // since processes last started there
)

func (m *Machine) joined(n job.Node) {
	m.nodes[n.Index], m.newNodes = &node{Node: n}, true
	if len(m.nodes) > m.quorum.size() && m.stage == begun {
		m.quorum.grow(m.now, len(m.nodes))
	}
	switch {
	case m.stage == joining && len(m.nodes) == m.enoughNodes():
		m.lastCall = m.now.Add(spareLastCall)
		if m.spec.MinNodes > 0 {
			m.lastCall = m.now.Add(m.spec.LastCall)
		}
	case m.stage == joining:
	case m.spec.MinNodes > 0 && len(m.nodes) == m.spec.Nodes:
		m.lastCall = m.now
	case m.spec.MinNodes > 0 && m.lastCall.IsZero():
		m.lastCall = m.now.Add(m.spec.LastCall)
	case m.spec.MinNodes == 0 && len(m.vacancies) > 0:
		m.fillVacancies()
	}
}

// enoughNodes is how many the job needs in order to begin.
func (m *Machine) enoughNodes() int {
	if m.spec.MinNodes > 0 {
		return m.spec.MinNodes
	}
	return m.spec.Nodes - m.spec.Spares
}

// complete reports whether every node that is meant to have ranks has joined.
func (m *Machine) complete() bool {
	if len(m.nodes) < m.spec.Nodes-m.spec.Spares {
		return false
	}
	if m.spec.Check != "" && len(m.nodes) < m.spec.Nodes { // the first check may need a spare at once
		return false
	}
	for index := range m.spec.Nodes - m.spec.Spares {
		if m.nodes[index] == nil {
			return false
		}
	}
	return true
}

// makePlan deals the ranks to the first nodes, as many as are no spares.
func (m *Machine) makePlan() {
	var nodes []job.Node
	for _, index := range slices.Sorted(maps.Keys(m.nodes)) {
		if len(nodes) < m.spec.Nodes-m.spec.Spares {
			nodes = append(nodes, m.nodes[index].Node)
		}
	}
	plan, err := job.NewPlan(m.spec, nodes)
	if err != nil {
		m.decide(job.Failure(job.ExitUsage, err))
		return
	}
	m.setPlan(plan)
}

// planIsWhole reports whether the plan has every node, and no other.
func (m *Machine) planIsWhole() bool {
	return len(m.plan.Shares) == len(m.nodes) && !slices.ContainsFunc(m.plan.Shares, func(s job.Share) bool {
		return m.nodes[s.Node.Index] == nil || m.nodes[s.Node.Index].Node != s.Node
	})
}

func (m *Machine) setPlan(plan job.Plan) {
	m.plan = plan
	m.do(job.Planned{Plan: plan})
}

// shareOn returns the number of a node's share, or -1.
func (m *Machine) shareOn(index int) int {
	return slices.IndexFunc(m.plan.Shares, func(s job.Share) bool { return s.Node.Index == index })
}

// spares lists the nodes that could take a share.
func (m *Machine) spares() (spares []*node) {
	if !m.spec.TakesLateNodes() || m.spec.MinNodes > 0 {
		return nil
	}
	busy := map[int]bool{}
	for _, share := range m.plan.Shares {
		busy[share.Node.Index] = true
	}
	for _, index := range slices.Sorted(maps.Keys(m.nodes)) {
		if n := m.nodes[index]; !busy[index] && !n.retired {
			spares = append(spares, n)
		}
	}
	return spares
}

// spareFor returns a spare that has room for a share, or nil.
func (m *Machine) spareFor(share job.Share) *node {
	for _, n := range m.spares() {
		if n.PerNode == 0 || n.PerNode >= share.Count {
			return n
		}
	}
	return nil
}

// vacate takes a share from its node, for this cause.
func (m *Machine) vacate(share int, cause job.Verdict) {
	m.vacancies[share] = cause
	m.plan = m.plan.Moving(share, job.Node{Index: job.NoNode, HostID: m.plan.Shares[share].Node.HostID})
	if m.replaceBy.IsZero() {
		m.replaceBy = m.now.Add(m.spec.ReplaceTimeout)
	}
	m.fillVacancies()
	if _, vacant := m.vacancies[share]; vacant {
		m.setPlan(m.plan)
		m.do(job.Notice{Lines: append(slices.Clip(cause.Lines), fmt.Sprintf("no spare is free; waiting up to %s for an agent to come", m.spec.ReplaceTimeout))})
	}
}

func (m *Machine) fillVacancies() {
	for _, at := range slices.Sorted(maps.Keys(m.vacancies)) {
		share := m.plan.Shares[at]
		spare := m.spareFor(share)
		if spare == nil {
			continue
		}
		delete(m.vacancies, at)
		plan := m.plan.Moving(at, spare.Node)
		if m.plan.Hosts == 1 && plan.Hosts > 1 {
			m.gang.obstacle = "the ranks were set up for one machine, and now span more"
		}
		m.setPlan(plan)
		m.news = append(m.news, fmt.Sprintf("node %d (%s) takes over %s", spare.Index, spare.Host, share.Ranks().Named()))
	}
	if len(m.vacancies) == 0 {
		m.replaceBy = time.Time{}
	}
}

// gaveUpReplacing ends the job, as no agent has come for a vacant share.
func (m *Machine) gaveUpReplacing() {
	v := m.vacancies[slices.Min(slices.Collect(maps.Keys(m.vacancies)))]
	v.Lines = append(slices.Clip(v.Lines), fmt.Sprintf("no agent came in its place within %s", m.spec.ReplaceTimeout))
	m.decide(v)
	m.fail(v)
}

// hostsReady reports whether processes can start for these ranks, or for all if there is no list. It has the checks run.
func (m *Machine) hostsReady(ranks job.RankSet) bool {
	if len(m.vacancies) > 0 {
		return false
	}
	var nodes []*node
	for _, share := range m.plan.Shares {
		if m.spec.Check != "" && share.Count > 0 && (ranks == nil || slices.ContainsFunc(ranks, share.Holds)) {
			nodes = append(nodes, m.nodes[share.Node.Index])
		}
	}
	for _, n := range nodes {
		if n.check == unchecked {
			n.check = checking
			m.do(job.Check{Node: n.Index, Command: m.spec.Check})
		}
	}
	if slices.ContainsFunc(nodes, func(n *node) bool { return n.check != passed }) {
		return false
	}
	for _, n := range nodes {
		n.check = unchecked
	}
	if len(m.news) > 0 {
		m.do(job.Notice{Lines: m.news})
		m.news = nil
	}
	return true
}

func (m *Machine) checked(e job.Checked) {
	n, at := m.nodes[e.Node], m.shareOn(e.Node)
	if n == nil || n.check != checking || at < 0 {
		return
	}
	n.check = passed
	if !e.Exit.Failed() && !e.Exit.Stopped {
		return
	}
	v := diagnose.CheckFailed(n.Node, e.Exit)
	if !m.canRetire(at) && (m.spec.ReplaceTimeout == 0 || !m.movable(at)) {
		m.decide(v)
		m.fail(v)
		return
	}
	if m.canRetire(at) {
		m.do(job.Notice{Lines: v.Lines})
	}
	m.retire(at, v)
}

// movable reports whether a share can go to another node. Some frameworks expect rank 0 at the leader's address.
func (m *Machine) movable(share int) bool { return share > 0 || !m.spec.FixedRankZero }

func (m *Machine) canRetire(share int) bool {
	return m.movable(share) && m.spareFor(m.plan.Shares[share]) != nil
}

// retire takes its share from a node that stays in the job. What still runs there is killed, and counts as dead at once.
func (m *Machine) retire(at int, cause job.Verdict) {
	r, share := m.gang, m.plan.Shares[at]
	m.nodes[share.Node.Index].retired = true
	if r.phase == recovering && r.view.Shares[at].Node == share.Node {
		m.do(job.Signal{Role: r.Name, Signal: syscall.SIGKILL, Ranks: share.Ranks()})
		m.loseRanks(share, cause)
	}
	m.vacate(at, cause)
}

// blameNode retires a node whose ranks keep being the culprit, if a spare is free.
func (m *Machine) blameNode(v job.Verdict) {
	if v.Culprit == nil || v.Culprit.Lost || v.Culprit.Rank == job.Nobody {
		m.blames = 0
		return
	}
	culprit := m.gang.view.ShareOf(v.Culprit.Rank).Node
	if culprit != m.blamed {
		m.blamed, m.blames = culprit, 0
	}
	m.blames++
	if at := m.shareOn(culprit.Index); m.blames >= mostBlames && at >= 0 && m.canRetire(at) {
		m.news = append(m.news, fmt.Sprintf("the ranks of node %d (%s) were the culprit %d times in a row", culprit.Index, culprit.Host, m.blames))
		m.retire(at, v)
	}
}

// loseRanks notes the end of the ranks of a share, of which no more will be heard.
func (m *Machine) loseRanks(share job.Share, cause job.Verdict) {
	r := m.gang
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

func (m *Machine) lost(e job.Lost) {
	n, r := m.nodes[e.Node], m.gang
	switch {
	case n == nil:
		return
	case r.Kind == job.External:
		m.left(job.Exit{Process: job.Process{Role: r.Name, Rank: e.Node}, Lost: true})
		return
	}
	delete(m.nodes, e.Node)
	delete(r.uncleared, e.Node)
	if m.stage == joining { // it may come again, as a Pod does
		m.do(job.Notice{Lines: []string{fmt.Sprintf("node %d (%s) left before the job began: %s", n.Index, n.Host, e.Why)}})
		return
	}
	at, share := m.shareOn(e.Node), job.Share{Node: n.Node}
	if at >= 0 {
		share = m.plan.Shares[at]
	}
	v := diagnose.NodeLost(r.view, share, e.Why)
	failedBefore := r.failed() || m.ending()
	// A recovery under way, or a restart that is due, has been paid for.
	mayGoOn := r.Kind == job.Workers || r.phase == recovering || r.wanted || r.hasBudget()
	replaceable := at >= 0 && mayGoOn && !m.ending() && (m.spareFor(share) != nil || m.spec.ReplaceTimeout > 0)
	elastic := m.spec.MinNodes > 0 && len(m.nodes) >= m.spec.MinNodes && mayGoOn
	if !replaceable && at >= 0 {
		r.obstacle = "a node is lost"
	}
	if at >= 0 && r.phase != idle && at < len(r.view.Shares) && r.view.Shares[at].Node == n.Node {
		m.loseRanks(share, v)
	}
	switch outvoted := m.quorum.lose(m.now, m.lossWindow(e)); {
	case at >= 0 && !replaceable && !elastic:
		m.fail(v)
		return
	case outvoted && m.spec.FailsOver():
		v.Lines = append(v.Lines, "more than half of the nodes are lost, and may go on without this one")
		m.fail(v)
		return
	case at < 0 || failedBefore || r.phase == idle || r.phase == recovering && replaceable:
		if at < 0 || m.spareFor(share) != nil || elastic {
			m.do(job.Notice{Lines: v.Lines})
		}
	case r.Kind == job.Workers && r.stoppable() && (len(r.unready) > 0 || r.obstacle != ""):
		m.breakPool(r, v)
		m.stop(r, syscall.SIGTERM)
	case r.Kind == job.Workers:
	case r.stoppable() && m.canRecover(r):
		m.becomeRecovering(r, v, nil)
	default:
		r.cause = &v
		m.stop(r, syscall.SIGTERM)
	}
	if replaceable {
		m.vacate(at, v)
	} else if r.phase == recovering && at >= 0 {
		r.cause = &v
		m.stop(r, syscall.SIGTERM)
	}
}

// grow restarts an elastic job on all the nodes that it now has. That is no failure, and costs no restart.
func (m *Machine) grow() {
	r := m.gang
	if r.phase != running || m.ending() || len(m.nodes) <= len(m.plan.Shares) {
		return
	}
	r.growing = true
	m.do(job.Notice{Lines: []string{fmt.Sprintf("restarting, to grow from %d to %d nodes", len(m.plan.Shares), len(m.nodes))}})
	m.stop(r, syscall.SIGTERM)
}

// standBy tells new spares that they are, so that they can make ready.
func (m *Machine) standBy() {
	if !m.newNodes || m.gang.phase != running {
		return
	}
	m.newNodes = false
	for _, n := range m.spares() {
		if !n.standby {
			n.standby = true
			m.do(job.StandBy{Node: n.Index})
		}
	}
}
