package collective

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/muster/muster/internal/collective/frame"
	"github.com/muster/muster/internal/collective/reduce"
)

// A script is a connection that brings these frames, whatever is written to it, and then ends.
type script struct {
	frame.Conn
	frames []queuedFrame
}

func (s *script) Peek() (*frame.Header, []byte, error) {
	if len(s.frames) == 0 {
		return nil, nil, io.EOF
	}
	return &s.frames[0].header, s.frames[0].payload, nil
}

func (s *script) Release()                       { s.frames = s.frames[1:] }
func (*script) Write(*frame.Header, []byte) bool { return true }
func (*script) Flush() bool                      { return true }
func (*script) Watch(bool) (int, int16)          { return -1, 0 }
func (*script) InFlight() bool                   { return false }
func (*script) Close()                           {}

// withScriptedPeer opens rank 0 of two, whose peer has published address and is connected already.
func withScriptedPeer(t *testing.T, address []byte, s *script) (*world, *Group) {
	w := planWorld(t, 2, plainTCP)
	e := w.open(0)
	e.links[1].install(s, 4, false)
	w.config.Store.Set(w.ctx, e.addressKey(1), append([]byte{}, address...))
	return w, e.World()
}

// The header of a frame that Recv takes for four bytes with tag 0.
func messageHeader(g *Group) frame.Header {
	return frame.Header{
		Stream:    frame.Stream{Epoch: g.endpoint.epoch.Load(), Group: g.id, Kind: frame.Message},
		Signature: frame.Signature{Bytes: 4, Verb: message, Type: uint8(reduce.Uint8)},
	}
}

func TestAPeerThatSendsTooFarAheadIsLost(t *testing.T) {
	s := new(script)
	w, g := withScriptedPeer(t, []byte("{}"), s)
	l, wanted := g.links[1], queuedFrame{header: messageHeader(g), payload: []byte("data")}
	early := wanted
	early.header.Tag = 1
	l.reading.Lock()
	l.unexpectedBytes = maxUnexpected - footprint(early.payload)
	s.frames = []queuedFrame{early, wanted, early, wanted, early, wanted}
	l.reading.Unlock()
	for _, tag := range []int64{0, 1, 0} { // receiving the early one makes room for another
		if err := g.Recv(w.ctx, make([]byte, 4), reduce.Uint8, 1, tag); err != nil {
			t.Fatal(err)
		}
	}
	if err := expect(g.Recv(w.ctx, make([]byte, 4), reduce.Uint8, 1, 0), Gone, []int{1}, "more than 8 GiB"); err != nil {
		t.Error(err)
	}
}

func TestControlMessagesOfOnePeerAreBounded(t *testing.T) {
	l, held := &link{endpoint: new(Endpoint), controls: map[controlKey]control{}}, control{Missing: []int{1}}
	for group := range uint64(maxControls) {
		l.controls[controlKey{group: group, kind: frame.Waiting}] = held
	}
	for i, n := range []control{{}, held, held} { // one wait ends, and two begin
		l.recordControl(&frame.Header{Stream: frame.Stream{Group: uint64(i * maxControls), Kind: frame.Waiting}}, n.encode())
		if (l.ended != nil) != (i == 2) {
			t.Errorf("with %d control messages: %v", len(l.controls), l.ended)
		}
	}
}

// FuzzFrames has a peer that holds the key say anything. Each line is a frame: its first bytes are mixed into the
// header that Recv expects, and the rest is its payload. Calls must end, with an error of ours or with the peer's data.
func FuzzFrames(f *testing.F) {
	const kindAt = 24
	line := func(kind frame.Kind, payload string) []byte {
		mask := make([]byte, frame.HeaderSize)
		mask[kindAt] = byte(kind ^ frame.Message)
		return append(mask, payload+"\n"...)
	}
	f.Add([]byte(`{"Port":1,"CPUs":3}`), slices.Concat(line(frame.Message, "da"), line(frame.Message, "ta"), line(frame.Collective, "")))
	f.Add([]byte(`{"CPUs":null}`), slices.Concat(line(frame.Waiting, `{"Missing":[-1,0,7]}`), line(frame.Epoch, ""), line(frame.Credit, "")))
	f.Add([]byte(`{"CPUs":-1}`), line(frame.Failure, `{"Error":{"Reason":1,"Ranks":[9],"Text":"lost"},"Call":1}`))
	f.Fuzz(func(t *testing.T, address, lines []byte) {
		s := new(script)
		w, g := withScriptedPeer(t, address, s)
		var frames []queuedFrame
		var sent []byte
		for line := range bytes.SplitSeq(lines, []byte("\n")) {
			p := queuedFrame{header: messageHeader(g), payload: line[min(len(line), frame.HeaderSize):]}
			for i, b := range line[:len(line)-len(p.payload)] {
				p.header.Raw()[i] ^= b
			}
			frames = append(frames, p)
			if p.header == messageHeader(g) {
				sent = append(sent, p.payload...)
			}
		}
		g.links[1].reading.Lock()
		s.frames = frames
		g.links[1].reading.Unlock()

		got := make([]byte, 4)
		received := g.Recv(w.ctx, got, reduce.Uint8, 1, 0)
		if received == nil && !bytes.HasPrefix(sent, got) {
			t.Errorf("received %q of %q", got, sent)
		}
		for _, err := range []error{received, g.Barrier(w.ctx)} {
			if _, ours := errors.AsType[*Error](err); err != nil && !ours || w.ctx.Err() != nil {
				t.Errorf("a call ended with %v", err)
			}
		}
	})
}
