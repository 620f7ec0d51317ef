package job

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"
)

// Node is an agent, as it introduces itself to the leader.
type Node struct {
	Index    int
	Host     string
	HostID   string // equal for agents that share a host
	CPUs     string // equal for those that share its CPUs too
	PerNode  int    // what --per-node comes to on its host, or 0
	Slots    int
	Survivor bool `json:",omitempty"` // it followed the leader that this one succeeds
}

// Share is one agent's part of an attempt: a block of ranks.
type Share struct {
	Node         Node
	First, Count int
	LocalFirst   int // the local rank of First, which is not 0 where agents share a host
	LocalSize    int // ranks on its host
	HostRank     int
	// CPUSize ranks run on the same CPUs, and First is number CPUFirst among them.
	CPUFirst, CPUSize int
	// The host has HostSize ranks of all gangs, among which this gang's first there is number HostFirst.
	HostFirst, HostSize int
}

// Plan says where the ranks of a gang run, or those of all gangs, one after the other.
type Plan struct {
	Size   int
	Hosts  int
	Shares []Share
}

// NewPlan deals the job's ranks to nodes in blocks.
func NewPlan(spec Spec, nodes []Node) (Plan, error) {
	nodes = slices.SortedFunc(slices.Values(nodes), func(a, b Node) int {
		if spec.ByName {
			return cmp.Or(naturalOrder(a.Host, b.Host), a.Index-b.Index)
		}
		return a.Index - b.Index
	})
	counts, err := deal(spec, nodes)
	if err == nil && spec.HasRoles() {
		err = fill(counts, spec.Ranks())
	}
	if err != nil {
		return Plan{}, err
	}
	for i, count := range counts {
		if count > MaxRanksPerNode {
			return Plan{}, fmt.Errorf("%d ranks on %s: one agent runs at most %d", count, nodes[i].Host, MaxRanksPerNode)
		}
	}
	plan := layOut(nodes, counts)
	if plan.Size > MaxRanks {
		return Plan{}, fmt.Errorf("%d ranks: a job has at most %d", plan.Size, MaxRanks)
	}
	return plan, spec.CheckRanks(plan.Size)
}

// Moving returns the plan in which another node has one of the shares.
func (p Plan) Moving(share int, to Node) Plan {
	nodes, counts := make([]Node, len(p.Shares)), make([]int, len(p.Shares))
	for i, s := range p.Shares {
		nodes[i], counts[i] = s.Node, s.Count
	}
	nodes[share] = to
	return layOut(nodes, counts)
}

func layOut(nodes []Node, counts []int) (plan Plan) {
	localSize, hostRank := map[string]int{}, map[string]int{}
	cpuSize := map[[2]string]int{}
	for i, node := range nodes {
		cpus := [2]string{node.HostID, node.CPUs}
		if _, seen := hostRank[node.HostID]; !seen && counts[i] > 0 {
			hostRank[node.HostID] = len(hostRank)
		}
		plan.Shares = append(plan.Shares, Share{
			Node: node, First: plan.Size, Count: counts[i],
			LocalFirst: localSize[node.HostID], HostRank: hostRank[node.HostID], CPUFirst: cpuSize[cpus],
		})
		plan.Size += counts[i]
		localSize[node.HostID] += counts[i]
		cpuSize[cpus] += counts[i]
	}
	for i, node := range nodes {
		plan.Shares[i].LocalSize, plan.Shares[i].HostSize = localSize[node.HostID], localSize[node.HostID]
		plan.Shares[i].CPUSize = cpuSize[[2]string{node.HostID, node.CPUs}]
	}
	plan.Hosts = len(hostRank)
	return plan
}

// deal returns the number of ranks under each node.
func deal(spec Spec, nodes []Node) ([]int, error) {
	ranks := spec.Ranks()
	asked := fmt.Sprint("-n ", ranks)
	if spec.HasRoles() {
		asked = fmt.Sprintf("the roles have %d ranks", ranks)
	}
	agentsOn, slots, slotted := map[string]int{}, 0, false
	for _, node := range nodes {
		agentsOn[node.HostID]++
		slots, slotted = slots+max(node.Slots, 1), slotted || node.Slots > 0
	}
	if slotted && ranks > slots {
		return nil, fmt.Errorf("%s, but the hosts have %d slots", asked, slots)
	}
	counts, left := make([]int, len(nodes)), ranks
	for i, node := range nodes {
		switch agents := agentsOn[node.HostID]; {
		case node.PerNode > 0 && agents == 1:
			counts[i] = node.PerNode
		case node.PerNode > 0 && agents != node.PerNode:
			return nil, fmt.Errorf("--per-node asks for %d ranks on %s, where %d agents run: start one agent "+
				"per machine or one per rank, or use -n", node.PerNode, node.Host, agents)
		case node.PerNode > 0:
			counts[i] = 1
		case ranks == 0:
			counts[i] = max(node.Slots, 1)
		case slotted:
			counts[i] = min(max(node.Slots, 1), left)
			left -= counts[i]
		default:
			counts[i] = ranks / len(nodes)
			if i < ranks%len(nodes) {
				counts[i]++
			}
		}
	}
	return counts, nil
}

// fill takes the counts as the room under each node, and leaves in them the first so many ranks.
func fill(counts []int, ranks int) error {
	left := ranks
	for i := range counts {
		counts[i] = min(counts[i], left)
		left -= counts[i]
	}
	if left > 0 {
		return fmt.Errorf("the roles have %d ranks, but --per-node makes room for %d", ranks, ranks-left)
	}
	return nil
}

// Part returns the plan of a gang that is size of the plan's ranks, from first on. It numbers them from 0, and has only
// the shares that hold some.
func (p Plan) Part(first, size int) Plan {
	var nodes []Node
	var counts, cpuFirsts []int
	var wholes []Share
	before := map[string]int{} // ranks of earlier gangs, by host
	for _, share := range p.Shares {
		skipped := min(max(first-share.First, 0), share.Count)
		before[share.Node.HostID] += skipped
		if count := min(share.First+share.Count, first+size) - share.First - skipped; count > 0 && skipped < share.Count {
			nodes, counts = append(nodes, share.Node), append(counts, count)
			wholes, cpuFirsts = append(wholes, share), append(cpuFirsts, share.CPUFirst+skipped)
		}
	}
	part := layOut(nodes, counts)
	for i, whole := range wholes {
		share := &part.Shares[i]
		share.CPUFirst, share.CPUSize = cpuFirsts[i], whole.CPUSize
		share.HostFirst, share.HostSize = before[whole.Node.HostID], whole.HostSize
	}
	return part
}

// On returns a node's share, if it has one.
func (p Plan) On(node int) (Share, bool) {
	if i := slices.IndexFunc(p.Shares, func(s Share) bool { return s.Node.Index == node }); i >= 0 {
		return p.Shares[i], true
	}
	return Share{}, false
}

// Single is the plan of a role that is one process, and has no ranks.
func Single(node Node) Plan {
	return Plan{Size: 1, Hosts: 1, Shares: []Share{{Node: node, First: Nobody, Count: 1}}}
}

func (p Plan) String() string { return fmt.Sprintf("%d ranks under %d agents", p.Size, len(p.Shares)) }

// ShareOf returns the share that holds rank.
func (p Plan) ShareOf(rank int) Share {
	return p.Shares[sort.Search(len(p.Shares), func(i int) bool { return rank < p.Shares[i].First+p.Shares[i].Count })]
}

// OnePerAgent reports whether every agent runs exactly one rank.
func (p Plan) OnePerAgent() bool {
	for _, share := range p.Shares {
		if share.Count != 1 {
			return false
		}
	}
	return true
}

// Ranks lists the ranks of the share.
func (s Share) Ranks() RankSet {
	ranks := make(RankSet, s.Count)
	for i := range ranks {
		ranks[i] = s.First + i
	}
	return ranks
}

// Holds reports whether rank is one of the share's.
func (s Share) Holds(rank int) bool { return s.First <= rank && rank < s.First+s.Count }

// naturalOrder compares names as people do, so that n2 comes before n10.
func naturalOrder(a, b string) int {
	const digits = "0123456789"
	for a != "" && b != "" {
		restA, restB := strings.TrimLeft(a, digits), strings.TrimLeft(b, digits)
		if restA == a || restB == b {
			if a[0] != b[0] {
				break
			}
			a, b = a[1:], b[1:]
			continue
		}
		numberA, numberB := strings.TrimLeft(a[:len(a)-len(restA)], "0"), strings.TrimLeft(b[:len(b)-len(restB)], "0")
		if order := cmp.Or(len(numberA)-len(numberB), strings.Compare(numberA, numberB)); order != 0 {
			return order
		}
		a, b = restA, restB
	}
	return strings.Compare(a, b)
}
