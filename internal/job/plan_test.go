package job

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestPlans(t *testing.T) {
	on := func(machines string, perNode int, slots ...int) (nodes []Node) {
		for i, machine := range strings.Split(machines, "") {
			nodes = append(nodes, Node{Index: i, Host: machine, HostID: machine, PerNode: perNode, Slots: append(slots, 0, 0, 0)[i]})
		}
		return nodes
	}
	for _, c := range []struct {
		ranks int
		nodes []Node
		want  string // for each agent: first rank+count, first local rank/local size
	}{
		{0, on("ab", 0), "0+1 0/1, 1+1 0/1"},
		{5, on("abc", 0), "0+2 0/2, 2+2 0/2, 4+1 0/1"},
		{1, on("ab", 0), "0+1 0/1, 1+0 0/0"},
		{6, on("aba", 0), "0+2 0/4, 2+2 0/2, 4+2 2/4"},
		{0, on("aab", 2), "0+1 0/2, 1+1 1/2, 2+2 0/2"},
		{0, on("aa", 3), "--per-node asks for 3 ranks on a, where 2 agents run"},
		{0, on("ab", 0, 3, 1), "0+3 0/3, 3+1 0/1"},
		{4, on("ab", 0, 3, 3), "0+3 0/3, 3+1 0/1"},
		{3, on("abc", 0, 0, 2), "0+1 0/1, 1+2 0/2, 3+0 0/0"},
		{7, on("ab", 0, 3, 3), "-n 7, but the hosts have 6 slots"},
	} {
		plan, err := NewPlan(Spec{Roles: []Role{{Ranks: c.ranks}}}, c.nodes)
		var got []string
		for _, s := range plan.Shares {
			got = append(got, fmt.Sprintf("%d+%d %d/%d", s.First, s.Count, s.LocalFirst, s.LocalSize))
		}
		if err == nil && strings.Join(got, ", ") != c.want || err != nil && !strings.HasPrefix(err.Error(), c.want) {
			t.Errorf("%d ranks on %v: got %v, %v; want %s", c.ranks, c.nodes, got, err, c.want)
		}
	}
}

func TestNaturalOrder(t *testing.T) {
	want := []string{"n", "n1", "n02", "n9", "n10", "n10-a2", "n10-a10", "node"}
	got := slices.Clone(want)
	slices.Reverse(got)
	slices.SortFunc(got, naturalOrder)
	if !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestRankSets(t *testing.T) {
	if set, err := ParseRankSet("7, 0-2,1"); err != nil || set.Named() != "ranks 0-2,7" {
		t.Errorf("got %v, %v", set, err)
	}
	for _, bad := range []string{"", "a", "-1", "2-1", "1,,2", "0-99999999999"} {
		if set, err := ParseRankSet(bad); err == nil {
			t.Errorf("%q gave %v", bad, set)
		}
	}
	if text := RanksWhere(1000, func(rank int) bool { return rank%2 == 0 }).String(); !strings.HasSuffix(text, ",30 and 484 more") {
		t.Errorf("got %s", text)
	}
}
