package job

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// An App is consecutive ranks of a gang that run one command, as each of those of MPI_Comm_spawn_multiple.
type App struct {
	Command Command // its variables add to the role's
	Ranks   int
	Hosts   []string `json:",omitempty"` // that share its ranks, each as HOST or HOST:SLOTS
}

// AppOf returns the number of the app that holds a rank.
func AppOf(apps []App, rank int) int {
	for number, app := range apps {
		if rank -= app.Ranks; rank < 0 {
			return number
		}
	}
	return 0
}

// spawnPrefix begins the name of every spawned role, and of no other.
const spawnPrefix = "spawn-"

// NewSpawned describes the job's nth spawned gang.
func NewSpawned(n int, parent string, apps []App) (Role, error) {
	r := Role{Name: spawnPrefix + strconv.Itoa(n), Kind: Spawned, Parent: parent, Apps: apps}
	for _, app := range apps {
		switch {
		case app.Command.IsZero() || app.Command.Args[0] == "":
			return r, errors.New("no program is named")
		case app.Ranks < 1 || app.Ranks > MaxRanks:
			return r, fmt.Errorf("%d ranks: give from 1 to %d", app.Ranks, MaxRanks)
		}
		r.Ranks += app.Ranks
	}
	if r.Ranks == 0 {
		return r, errors.New("no program is named")
	}
	return r, nil
}

// PlanApps deals apps to the nodes of the plan: to the hosts that they name, or else to home.
func (p Plan) PlanApps(apps []App, home Node) (Plan, error) {
	var nodes []Node
	var counts []int
	for _, app := range apps {
		hosts, slots, err := p.findHosts(app.Hosts, home)
		if err != nil {
			return Plan{}, err
		}
		for i, count := range divide(app.Ranks, slots) {
			switch at := slices.Index(nodes, hosts[i]); {
			case count == 0:
			case at < 0:
				nodes, counts = append(nodes, hosts[i]), append(counts, count)
			case at == len(nodes)-1:
				counts[at] += count
			default:
				return Plan{}, fmt.Errorf("the ranks on %s would not be consecutive: name the hosts in another order", hosts[i].Host)
			}
		}
	}
	return layOut(nodes, counts), nil
}

func (p Plan) findHosts(names []string, home Node) (nodes []Node, slots []int, _ error) {
	if len(names) == 0 {
		return []Node{home}, []int{1}, nil
	}
	candidates := []Node{home}
	for _, share := range p.Shares {
		candidates = append(candidates, share.Node)
	}
	for _, name := range names {
		host, number, counted := strings.Cut(strings.TrimSpace(name), ":")
		count, err := strconv.Atoi(number)
		if !counted {
			count = 1
		} else if err != nil || count < 1 || count > MaxRanksPerNode {
			return nil, nil, fmt.Errorf("%.80q: give HOST, or HOST:SLOTS with up to %d slots", name, MaxRanksPerNode)
		}
		at := slices.IndexFunc(candidates, func(n Node) bool {
			return host == "localhost" || host == n.Host || strings.HasPrefix(n.Host, host+".") || strings.HasPrefix(host, n.Host+".")
		})
		if at < 0 {
			return nil, nil, fmt.Errorf("%.80q is not among the hosts of the ranks that spawn", host)
		}
		nodes, slots = append(nodes, candidates[at]), append(slots, count)
	}
	return nodes, slots, nil
}

// divide shares out ranks in proportion to the slots. The first get what is left over.
func divide(ranks int, slots []int) []int {
	total := 0
	for _, count := range slots {
		total += count
	}
	counts, left := make([]int, len(slots)), ranks%total
	for i, count := range slots {
		counts[i] = ranks/total*count + min(count, left)
		left -= min(count, left)
	}
	return counts
}
