package leader

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/proto"
)

// addresses is how the hosts of a job reach each other: by the addresses that connections really came from and
// went to, never by a name that perhaps only its owner can resolve.
type addresses struct {
	leader netip.Addr
	gang   map[netip.Addr]bool
	extra  []netip.Prefix
}

func (l *Leader) addresses() addresses {
	a := addresses{gang: map[netip.Addr]bool{}, extra: l.Spec.Allow}
	for _, share := range slices.Backward(l.whole.Shares) {
		c := l.agents[share.Node.Index]
		if c == nil {
			continue
		}
		for _, addr := range append([]netip.Addr{c.addr}, c.join.Addrs...) {
			a.gang[addr.WithZone("")] = true
		}
		if c.join.Node.HostID != l.agents[0].join.Node.HostID && !c.via.IsLoopback() {
			a.leader = c.via
		}
	}
	a.leader = cmp.Or(a.leader, netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	return a
}

func (a addresses) of(c *conn) netip.Addr {
	if a.leader.IsLoopback() || !c.addr.IsValid() || c.addr.IsLoopback() {
		return a.leader
	}
	return c.addr
}

func (a addresses) allowed(addr netip.Addr) bool {
	return a.gang[addr] || slices.ContainsFunc(a.extra, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// blocks says where the ranks under each agent are reached.
func (l *Leader) blocks(plan job.Plan, addrs addresses) (blocks []proto.Block) {
	for _, share := range plan.Shares {
		block := proto.Block{Node: share.Node.Index, Count: share.Count, Host: share.Node.Host}
		if agent := l.agents[share.Node.Index]; agent != nil {
			block.Addr = addrs.of(agent).String()
		}
		blocks = append(blocks, block)
	}
	return blocks
}
