package acl

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A socketTable looks up TCP sockets of this network namespace. The zero value is ready for use.
type socketTable struct {
	mu      sync.Mutex
	netlink *os.File // opened on first use
	closed  bool
}

// find returns the socket at from that is connected to to, or the zero socket if there is none.
func (t *socketTable) find(from, to netip.AddrPort) (socket, error) {
	if s, ok := t.ask(from, to); ok {
		return s, nil
	}
	// Netlink says the same for no such socket, one tied to an interface, and a kernel without tcp_diag.
	return scan(from, to)
}

func (t *socketTable) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	if t.netlink != nil {
		_ = t.netlink.Close()
	}
}

// The structures of sock_diag(7).
type (
	diagID struct {
		SrcPort, DstPort [2]byte
		Src, Dst         [16]byte
		Interface        uint32
		Cookie           uint64
	}
	diagRequest struct {
		Header           unix.NlMsghdr
		Family, Protocol uint8
		_                [2]byte
		States           uint32
		ID               diagID
	}
	diagReply struct {
		Header     unix.NlMsghdr
		_          [4]byte
		ID         diagID
		_          [3]uint32
		UID, Inode uint32
	}
)

// ask looks the socket up through netlink, in constant time.
func (t *socketTable) ask(from, to netip.AddrPort) (socket, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.netlink == nil && !t.closed {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
		if err != nil {
			return socket{}, false
		}
		t.netlink = os.NewFile(uintptr(fd), "sock_diag")
	}

	request := newDiagRequest(from, to)
	if binary.Write(t.netlink, binary.NativeEndian, &request) != nil {
		return socket{}, false
	}
	var reply diagReply
	buffer := make([]byte, binary.Size(&reply)) // the datagram's further attributes are dropped
	n, _ := t.netlink.Read(buffer)
	if _, err := binary.Decode(buffer[:n], binary.NativeEndian, &reply); err != nil {
		return socket{}, false
	}
	// Failing an exact match the kernel offers a listener on the port, which is not the peer.
	if reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY || reply.ID.DstPort != request.ID.DstPort {
		return socket{}, false
	}
	return socket{open: reply.Inode != 0, uid: reply.UID}, true
}

func newDiagRequest(from, to netip.AddrPort) diagRequest {
	const any32, any64 = ^uint32(0), ^uint64(0)
	r := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: any32, ID: diagID{Cookie: any64}}
	r.Header = unix.NlMsghdr{Len: uint32(binary.Size(&r)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if from.Addr().Is4() {
		r.Family = unix.AF_INET // which also finds IPv6 sockets with mapped addresses
	}
	binary.BigEndian.PutUint16(r.ID.SrcPort[:], from.Port())
	binary.BigEndian.PutUint16(r.ID.DstPort[:], to.Port())
	copy(r.ID.Src[:], from.Addr().AsSlice())
	copy(r.ID.Dst[:], to.Addr().AsSlice())
	return r
}

// scan looks the socket up in /proc, in time that grows with the number of sockets.
func scan(from, to netip.AddrPort) (socket, error) {
	if from.Addr().Is4() {
		if s, err := scanFile("/proc/net/tcp", from, to); s.open || err != nil {
			return s, err
		}
	}
	s, err := scanFile("/proc/net/tcp6", mapped(from), mapped(to))
	if from.Addr().Is4() && errors.Is(err, fs.ErrNotExist) {
		return socket{}, nil // a kernel without IPv6
	}
	return s, err
}

func scanFile(path string, from, to netip.AddrPort) (socket, error) {
	file, err := os.Open(path)
	if err != nil {
		return socket{}, err
	}
	defer file.Close()
	const uidColumn, inodeColumn = 7, 9
	ends := ": " + procText(from) + " " + procText(to) + " "
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		if line := lines.Text(); strings.Contains(line, ends) {
			if columns := strings.Fields(line); len(columns) > inodeColumn {
				uid, err := strconv.ParseUint(columns[uidColumn], 10, 32)
				return socket{open: columns[inodeColumn] != "0", uid: uint32(uid)}, err
			}
		}
	}
	return socket{}, lines.Err()
}

func mapped(end netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(end.Addr().As16()), end.Port())
}

// procText writes an endpoint as /proc does: the address as native 32-bit words, then the port.
func procText(end netip.AddrPort) string {
	var text []byte
	for addr := end.Addr().AsSlice(); len(addr) > 0; addr = addr[4:] {
		text = fmt.Appendf(text, "%08X", binary.NativeEndian.Uint32(addr))
	}
	return fmt.Sprintf("%s:%04X", text, end.Port())
}
