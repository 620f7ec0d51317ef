package wire

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"testing/synctest"
)

type cargo struct{}

func (cargo) Bulky() {}

func init() { Register(cargo{}) }

func goodbye(why error) any { return note{why.Error()} }

// promise is the start of a frame, whose sizes are only claimed.
func promise(header string, headerSize, files uint32, bodySize uint64) []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, struct {
		Header, Files uint32
		Body, Call    uint64
		Client        uint32
	}{Header: headerSize, Files: files, Body: bodySize})
	return append(data, header...)
}

func TestAClientThatBreaksALimitIsToldWhichAtOnce(t *testing.T) {
	for want, sent := range map[string][]byte{
		"a message of 16777217 bytes: the most is 16777216":           promise("", maxRequest+1, 0, 0),
		"wire.note with a body of 16777217 bytes: the most is 167772": promise("note", 4, 0, maxBody+1),
		"a body of 1099511627777":                                     promise("cargo", 5, 0, maxBulk+1),
		"9 descriptors":                                               promise("note", 4, maxFiles+1, 0),
		"came without its descriptors":                                promise("note", 4, 1, 0),
		`unknown message "nope"`:                                      promise("nope", 4, 0, 0),
		"message note: unexpected end":                                promise("note {", 6, 0, 0),
	} {
		client, server := unixPair(t)
		server.LimitAsClient(goodbye)
		client.stream.Write(sent)
		if _, err := server.Receive(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the server got %v, want %s", err, want)
		}
		f, err := client.Receive()
		if told, _ := f.Message.(note); !strings.Contains(told.Text, want) {
			t.Errorf("the client got %v, %v; want %s", f.Message, err, want)
		}
		if _, err := client.Receive(); err == nil {
			t.Errorf("%s: the link lives on", want)
		}
	}
}

func TestOnlyABulkyMessageHasGigabytes(t *testing.T) {
	const size = 5 << 30
	for message, taken := range map[any]bool{cargo{}: true, note{}: false} {
		from, to := unixPair(t)
		to.LimitAsClient(goodbye)
		body, err := fill(size, func(f *os.File) error { return f.Truncate(size) })
		if err != nil {
			t.Fatal(err)
		}
		from.Send(Frame{Message: message, Body: body})
		body.Release()
		f, err := to.Receive()
		if taken != (f.Body.Len() == size) {
			t.Errorf("%T came with %d bytes, %v", message, f.Body.Len(), err)
		}
		f.Body.Release()
		from.Close()
		to.Close()
	}
}

// Passed on, such a body would break the link of a whole host.
func TestABodyThatCannotBeReadIsRefused(t *testing.T) {
	folder, err := os.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	from, to := unixPair(t)
	defer from.Close()
	body := withFiles([]*os.File{folder}, 1)
	from.Send(Frame{Message: cargo{}, Body: body})
	body.Release()
	if _, err := to.Receive(); err == nil || !strings.Contains(err.Error(), "does not hold its 1 bytes") {
		t.Errorf("got %v", err)
	}
}

func TestAReplyThatIsTooLargeSparesTheLink(t *testing.T) {
	head, _ := appendHead(nil, Frame{Message: note{"0123456789"}, Call: 3, Client: 4}, 0, 10)
	conn := NewConn(recording{bytes.NewReader(head)})
	defer conn.Close()
	if f, err := conn.Receive(); f != (Frame{Message: TooLarge{"note", 26}, Call: 3, Client: 4}) {
		t.Errorf("got %+v, %v", f, err)
	}
}

func TestAClientThatDoesNotReadIsDropped(t *testing.T) {
	ours, _ := net.Pipe()
	conn, value := NewConn(ours), Bytes(make([]byte, maxBody))
	conn.LimitAsClient(goodbye)
	for range 2*maxUnread/maxBody + 1 { // the writer may have taken half
		conn.Send(Frame{Message: note{}, Body: value})
	}
	if _, err := conn.Receive(); Why(err) != "it does not read what is sent to it" {
		t.Errorf("got %v", err)
	}
}

func TestPaceHoldsASenderToItsReader(t *testing.T) {
	for most, body := range map[int]*Blob{paceFrames: nil, paceBytes / (1 << 20): Bytes(make([]byte, 1<<20))} {
		synctest.Test(t, func(t *testing.T) {
			from, to := Pipe()
			sent := 0
			go func() {
				defer from.Close()
				for ; sent < 3*most; sent++ {
					from.Send(Frame{Message: note{}, Body: body})
					from.Throttle()
				}
			}()
			synctest.Wait()
			if sent != most {
				t.Errorf("with no reader, %d frames were sent, not %d", sent, most)
			}
			received := 0
			if err := Serve(to, func(Frame) { received++ }); err != io.EOF || received != 3*most {
				t.Errorf("received %d frames and %v", received, err)
			}
		})
	}
}
