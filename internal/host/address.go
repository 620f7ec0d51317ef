package host

import (
	"cmp"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"strings"
)

// Addresses returns the addresses at which others may reach this host, likeliest first and loopback last.
// Link-local ones are left out.
func Addresses() []netip.Addr {
	var found []link
	interfaces, _ := net.Interfaces()
	for _, iface := range interfaces {
		if iface.Flags&net.FlagUp == 0 {
			continue
		}
		l := link{name: iface.Name, running: iface.Flags&net.FlagRunning != 0}
		addrs, _ := iface.Addrs()
		for _, addr := range addrs {
			if prefix, ok := addr.(*net.IPNet); ok {
				ip, _ := netip.AddrFromSlice(prefix.IP)
				l.addr = ip.Unmap()
				found = append(found, l)
			}
		}
	}
	return likeliestFirst(found, defaultRoutes(root()))
}

// A link is one address of an interface.
type link struct {
	name    string
	running bool
	addr    netip.Addr
}

func likeliestFirst(links []link, routed []string) []netip.Addr {
	tier := func(l link) int {
		switch {
		case l.addr.IsLoopback():
			return 4
		case !l.running:
			return 3
		case slices.Contains(routed, l.name):
			return 0
		case hostOnly(l.name):
			return 2
		}
		return 1
	}
	slices.SortStableFunc(links, func(a, b link) int {
		return cmp.Or(tier(a)-tier(b), a.addr.BitLen()-b.addr.BitLen())
	})
	var addrs []netip.Addr
	for _, l := range links {
		if (l.addr.IsGlobalUnicast() || l.addr.IsLoopback()) && !slices.Contains(addrs, l.addr) {
			addrs = append(addrs, l.addr)
		}
	}
	return addrs
}

// hostOnly recognises the bridges of containers and virtual machines, whose address is often the same on every host.
func hostOnly(name string) bool {
	return slices.ContainsFunc([]string{"docker", "br-", "virbr", "veth", "cni", "podman", "lxcbr", "lxdbr", "kube-"},
		func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// defaultRoutes returns the interfaces that carry a default route.
func defaultRoutes(fsys fs.FS) []string {
	var names []string
	for line := range strings.Lines(read(fsys, "proc/net/route")) {
		const iface, mask = 0, 7
		if f := strings.Fields(line); len(f) > mask && f[mask] == "00000000" {
			names = append(names, f[iface])
		}
	}
	for line := range strings.Lines(read(fsys, "proc/net/ipv6_route")) {
		const prefixLength, iface = 1, 9
		if f := strings.Fields(line); len(f) > iface && f[prefixLength] == "00" && f[iface] != "lo" {
			names = append(names, f[iface])
		}
	}
	return names
}
