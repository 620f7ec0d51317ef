package job

import (
	"fmt"
	"strings"
	"testing"
)

func TestAppsAreDealtToTheirHosts(t *testing.T) {
	nodes := []Node{{Index: 0, Host: "a"}, {Index: 1, Host: "b.example"}, {Index: 2, Host: "a"}}
	plan := layOut(nodes, []int{1, 1, 1})
	on := func(ranks int, hosts ...string) App { return App{Ranks: ranks, Hosts: hosts} }
	for want, apps := range map[string][]App{
		"3 on 2":                   {on(1), on(2, "localhost")},
		"2 on 1, 1 on 2":           {on(3, "b", "a.example")},
		"1 on 2":                   {on(1, "a", "b")},
		"6 on 1, 3 on 2":           {on(8, "b:3", "a"), on(1)},
		`"b:0": give HOST`:         {on(1, "b:0")},
		`"c" is not among`:         {on(1, "c")},
		"would not be consecutive": {on(1), on(1, "b"), on(1)},
	} {
		dealt, err := plan.PlanApps(apps, nodes[2])
		var shares []string
		for _, share := range dealt.Shares {
			shares = append(shares, fmt.Sprintf("%d on %d", share.Count, share.Node.Index))
		}
		if got := strings.Join(shares, ", "); got != want && !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q and %v, want %q", got, err, want)
		}
	}
}
