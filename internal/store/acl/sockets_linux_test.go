package acl

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
)

// FuzzSocketTable lists both ends of a connection, whose owners differ. Taking one for the other would let a stranger in.
func FuzzSocketTable(f *testing.F) {
	f.Add([]byte{127, 0, 0, 1}, uint16(7000), uint16(40000), uint32(1000), "garbage")
	f.Add(netip.IPv6Loopback().AsSlice(), uint16(1), uint16(256), uint32(0), ": 0 0 ")
	path := filepath.Join(f.TempDir(), "tcp")
	f.Fuzz(func(t *testing.T, address []byte, ours, theirs uint16, uid uint32, garbage string) {
		addr, valid := netip.AddrFromSlice(address)
		if !valid || ours == theirs {
			return
		}
		server, client := netip.AddrPortFrom(addr, ours), netip.AddrPortFrom(addr, theirs)
		row := func(from, to netip.AddrPort, uid uint32) string {
			return fmt.Sprintf("   0: %s %s 01 0:0 00:0 0 %5d 0 4711 1\n", procText(from), procText(to), uid)
		}
		os.WriteFile(path, []byte(row(server, client, uid+1)+row(client, server, uid)+garbage), 0o600)
		if got, err := scanFile(path, client, server); err != nil || got != (socket{open: true, uid: uid}) {
			t.Errorf("got %+v, %v; want the uid %d", got, err, uid)
		}
		os.WriteFile(path, []byte(": "+procText(client)+" "+procText(server)+" "+garbage), 0o600)
		scanFile(path, client, server)
	})
}
