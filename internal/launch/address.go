package launch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"syscall"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/rendezvous"
)

// listen opens the leader's port.
func (l *launcher) listen() (net.Listener, error) {
	if l.Spec.Leader != "" {
		return listenAt(l.Spec.Leader, l.Spec.Ports)
	}
	if l.place.oneHost {
		return port.Listen("127.0.0.1", 0, l.Spec.Ports)
	}
	if point, ok := l.place.meeting.(*rendezvous.Point); ok {
		for _, likely := range point.Ports() {
			if listener, err := port.Listen("", likely, l.Spec.Ports); err == nil {
				return listener, nil
			}
		}
	}
	return port.Listen("", 0, l.Spec.Ports)
}

// listenAt does not resolve a name, which may lead here only from elsewhere, or only later.
func listenAt(address string, in job.PortRange) (net.Listener, error) {
	host, number, _ := net.SplitHostPort(address)
	want, _ := strconv.Atoi(number)
	if ip, err := netip.ParseAddr(host); host != "localhost" && (err != nil || !ip.IsLoopback()) {
		host = ""
	}
	listener, err := port.Listen(host, want, in)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("cannot lead at %s: %w; does another process claim to be number 0?", address, syscall.EADDRINUSE)
	} else if err != nil {
		return nil, fmt.Errorf("cannot lead at %s: %w", address, err)
	}
	return listener, nil
}

// addressesOf returns where others may reach a listener.
func addressesOf(listener net.Listener) []string {
	if addr := listener.Addr().(*net.TCPAddr); !addr.IP.IsUnspecified() {
		return []string{addr.String()}
	}
	return withPort(ownAddresses(), port.Of(listener))
}

// ownAddresses leaves loopback out where there is anything else: on another host it would lead to a stranger.
func ownAddresses() []netip.Addr {
	all := host.Addresses()
	if outer := slices.DeleteFunc(slices.Clone(all), netip.Addr.IsLoopback); len(outer) > 0 {
		return outer
	}
	return all
}

func withPort(ips []netip.Addr, number int) (addrs []string) {
	for _, ip := range ips {
		addrs = append(addrs, netip.AddrPortFrom(ip, uint16(number)).String())
	}
	return addrs
}

// shortcut replaces the addresses of a leader on this very host by the loopback one.
func shortcut(addrs []string) []string {
	first, err := netip.ParseAddrPort(addrs[0])
	if err != nil || first.Addr().IsLoopback() || !slices.Equal(addrs, withPort(ownAddresses(), int(first.Port()))) {
		return addrs
	}
	return []string{fmt.Sprintf("127.0.0.1:%d", first.Port())}
}

// isOwn reports whether a HOST:PORT is on this host, as far as can be told now.
func isOwn(ctx context.Context, address string) bool {
	name, _, _ := net.SplitHostPort(address)
	if ours, _ := os.Hostname(); name == ours {
		return true
	}
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	own := host.Addresses()
	return slices.ContainsFunc(ips, func(ip netip.Addr) bool { return ip.IsLoopback() || slices.Contains(own, ip.Unmap()) })
}
