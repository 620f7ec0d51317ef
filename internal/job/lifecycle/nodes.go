package lifecycle

import (
	"fmt"
	"maps"
	"slices"
	"strings"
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
	checks  map[*role]checkState // one run serves all the gangs that wait for it
	retired bool                 // it gets no ranks again
	standby bool                 // it has been told that it is a spare
}

type checkState int

const (
	unchecked checkState = iota
	checking
	passed // since the gang's processes last started there
)

func (n *node) awaitingCheck() (gangs []*role) {
	for r, state := range n.checks {
		if state == checking {
			gangs = append(gangs, r)
		}
	}
	return gangs
}

func (m *Machine) joined(n job.Node) {
	m.nodes[n.Index], m.newNodes = &node{Node: n, checks: map[*role]checkState{}}, true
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
	for _, r := range m.gangs {
		part := plan
		if len(m.gangs) > 1 {
			part = plan.Part(r.first, r.Ranks)
		}
		if r.plan.Hosts == 1 && part.Hosts > 1 {
			r.obstacle = nowSpansMore
		}
		r.plan = part
		m.do(job.Planned{Role: r.Name, Plan: part})
	}
}

const nowSpansMore = "the ranks were set up for one machine, and now span more"

// gangsOn lists the gangs that have a share on a node, and still need it.
func (m *Machine) gangsOn(index int) []*role {
	return slices.DeleteFunc(slices.Clone(m.gangs), func(r *role) bool {
		_, has := r.plan.On(index)
		return !has || r.finished
	})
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
		if m.plan.Hosts == 1 && plan.Hosts > 1 { // every gang's servers listen on loopback
			for _, r := range m.gangs {
				r.obstacle = nowSpansMore
			}
		}
		m.setPlan(plan)
		var ranks []string
		for _, r := range m.gangsOn(spare.Index) {
			taken, _ := r.plan.On(spare.Index)
			ranks = append(ranks, taken.Ranks().NamedIn(r.Name))
		}
		m.news = append(m.news, fmt.Sprintf("node %d (%s) takes over %s", spare.Index, spare.Host, strings.Join(ranks, " and ")))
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
func (m *Machine) hostsReady(r *role, ranks job.RankSet) bool {
	if _, vacant := r.plan.On(job.NoNode); vacant {
		return false
	}
	var nodes []*node
	for _, share := range r.plan.Shares {
		if m.spec.Check != "" && share.Count > 0 && (ranks == nil || slices.ContainsFunc(ranks, share.Holds)) {
			nodes = append(nodes, m.nodes[share.Node.Index])
		}
	}
	for _, n := range nodes {
		if n.checks[r] != unchecked {
			continue
		}
		if len(n.awaitingCheck()) == 0 {
			m.do(job.Check{Node: n.Index, Command: m.spec.Check})
		}
		n.checks[r] = checking
	}
	if slices.ContainsFunc(nodes, func(n *node) bool { return n.checks[r] != passed }) {
		return false
	}
	for _, n := range nodes {
		delete(n.checks, r)
	}
	if len(m.news) > 0 {
		m.do(job.Notice{Lines: m.news})
		m.news = nil
	}
	return true
}

func (m *Machine) checked(e job.Checked) {
	n, at := m.nodes[e.Node], m.shareOn(e.Node)
	if n == nil || len(n.awaitingCheck()) == 0 || at < 0 {
		return
	}
	for _, r := range n.awaitingCheck() {
		n.checks[r] = passed
	}
	if !e.Exit.Failed() && !e.Exit.Stopped {
		return
	}
	v := diagnose.CheckFailed(n.Node, e.Exit)
	stranded := slices.ContainsFunc(m.gangsOn(e.Node), func(r *role) bool { return !r.mayLoseRanks() })
	if stranded || !m.canRetire(at) && (m.spec.ReplaceTimeout == 0 || !m.movable(at)) {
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
	n := m.nodes[m.plan.Shares[at].Node.Index]
	n.retired = true
	clear(n.checks)
	for _, r := range m.gangsOn(n.Index) {
		if share, runs := r.runsOn(n.Node); runs && r.stoppable() {
			m.do(job.Signal{Role: r.Name, Signal: syscall.SIGKILL, Ranks: share.Ranks()})
			failedBefore := r.failed()
			m.loseRanks(r, share, cause.Of(r.Name))
			m.goOnWithout(r, cause.Of(r.Name), failedBefore, true)
		}
	}
	m.vacate(at, cause)
}

// blameNode retires a node whose ranks keep being the culprit, if a spare is free and no other gang would pay for it.
func (m *Machine) blameNode(r *role, v job.Verdict) {
	if v.Culprit == nil || v.Culprit.Lost || v.Culprit.Role != r.Name {
		r.blames = 0
		return
	}
	culprit := r.view.ShareOf(v.Culprit.Rank).Node
	if culprit != r.blamed {
		r.blamed, r.blames = culprit, 0
	}
	r.blames++
	if at := m.shareOn(culprit.Index); r.blames >= mostBlames && at >= 0 && m.canRetire(at) && len(m.gangsOn(culprit.Index)) == 1 {
		m.news = append(m.news, fmt.Sprintf("the ranks of node %d (%s) were the culprit %d times in a row", culprit.Index, culprit.Host, r.blames))
		m.retire(at, v)
	}
}

// grow restarts an elastic job on all the nodes that it now has. That is no failure, and costs no restart.
func (m *Machine) grow() {
	r := m.gangs[0] // an elastic job has no other
	if r.phase != running || m.ending() || len(m.nodes) <= len(m.plan.Shares) {
		return
	}
	r.growing = true
	m.do(job.Notice{Lines: []string{fmt.Sprintf("restarting, to grow from %d to %d nodes", len(m.plan.Shares), len(m.nodes))}})
	m.stop(r, syscall.SIGTERM)
}

// standBy tells new spares that they are, so that they can make ready.
func (m *Machine) standBy() {
	if !m.newNodes || slices.ContainsFunc(m.gangs, func(r *role) bool { return r.wanted }) || !slices.ContainsFunc(m.gangs, func(r *role) bool { return r.phase == running }) {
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
