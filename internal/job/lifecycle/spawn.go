package lifecycle

import (
	"errors"
	"fmt"
	"slices"

	"github.com/muster/muster/internal/job"
)

// A gang that ranks spawn belongs to their present attempt, and so does any that it spawns in turn. The attempt lasts
// until all of them have ended. Their failures go into its evidence, so there is one first cause, and one restart.

// PlanSpawn describes the gang that a rank asks for, or says why it cannot start. It starts with job.Spawning.
func (m *Machine) PlanSpawn(by job.Process, apps []job.App) (job.Spawning, error) {
	r := m.member(by)
	if r == nil || r.phase != running || m.parentOf(r).phase != running {
		return job.Spawning{}, errors.New("the ranks are being stopped")
	}
	parent := m.parentOf(r)
	role, err := job.NewSpawned(m.spawns+1, parent.Name, apps)
	if err != nil {
		return job.Spawning{}, err
	}
	plan, err := parent.view.PlanApps(apps, r.view.ShareOf(by.Rank).Node)
	if err != nil {
		return job.Spawning{}, err
	}
	return job.Spawning{Role: role, Plan: plan}, m.fit(plan)
}

// fit checks the limits, and has each share count the ranks that run on its CPUs already.
func (m *Machine) fit(plan job.Plan) error {
	shares := slices.Concat(m.plan.Shares, plan.Shares)
	for _, r := range m.active(job.Spawned) {
		shares = append(shares, r.plan.Shares...)
	}
	total, byNode, byCPUs := 0, map[int]int{}, map[[2]string]int{}
	for _, share := range shares {
		total += share.Count
		byNode[share.Node.Index] += share.Count
		byCPUs[[2]string{share.Node.HostID, share.Node.CPUs}] += share.Count
	}
	if total > job.MaxRanks {
		return fmt.Errorf("that would make %d ranks: a job has at most %d", total, job.MaxRanks)
	}
	for i, share := range plan.Shares {
		if count := byNode[share.Node.Index]; count > job.MaxRanksPerNode {
			return fmt.Errorf("that would make %d ranks on %s: one agent runs at most %d", count, share.Node.Host, job.MaxRanksPerNode)
		}
		plan.Shares[i].CPUSize = byCPUs[[2]string{share.Node.HostID, share.Node.CPUs}]
	}
	return nil
}

func (m *Machine) spawn(e job.Spawning) {
	r, parent := newRole(e.Role, 0), m.role(e.Role.Parent)
	m.spawns++
	m.roles = append(m.roles, r)
	r.plan, r.killAt = e.Plan, parent.killAt
	parent.obstacle = job.InMPIWorld
	parent.evidence.HasSpawned()
	m.do(job.Planned{Role: r.Name, Plan: r.plan})
	m.becomeRunning(r)
}

// parentOf returns the gang to whose attempt a role belongs, which is itself unless it was spawned.
func (m *Machine) parentOf(r *role) *role {
	if r.Kind == job.Spawned {
		return m.role(r.Parent)
	}
	return r
}

func (m *Machine) spawnedBy(parent *role) []*role {
	return slices.DeleteFunc(m.active(job.Spawned), func(r *role) bool { return r.Parent != parent.Name })
}

// live counts a role's processes, and those that they have spawned.
func (m *Machine) live(r *role) int {
	count := r.evidence.Live()
	for _, spawned := range m.spawnedBy(r) {
		count += spawned.evidence.Live()
	}
	return count
}

// spawnedExited forgets a rank that has left MPI in good order. Any other leaves its peers waiting.
func (m *Machine) spawnedExited(r *role, exit job.Exit) {
	if !exit.Failed() && !exit.Unfinalized {
		return
	}
	parent := m.parentOf(r)
	parent.evidence.Add(exit, m.now)
	if parent.phase != running {
		return
	}
	if !exit.Failed() {
		parent.evidence.Need(exit.Process)
	}
	m.becomeSettling(parent)
}

func (m *Machine) spawnedEnded(r *role) {
	m.roles = slices.DeleteFunc(slices.Clone(m.roles), func(other *role) bool { return other == r }) // advance is going through them
	m.do(job.Removed{Role: r.Name})
}
