package wire

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

type note struct{ Text string }

func init() { Register(note{}) }

func unixPair(t *testing.T) (*Conn, *Conn) {
	ours, file, err := SocketPair()
	if err != nil {
		t.Fatal(err)
	}
	theirs, err := Adopt(file)
	if err != nil {
		t.Fatal(err)
	}
	return NewConn(ours), NewConn(theirs)
}

func TestWhatWasFlushedSurvivesItsSender(t *testing.T) {
	sender, receiver := unixPair(t)
	defer receiver.Close()
	sender.Send(Frame{Message: note{"last"}})
	sender.Flush()
	sender.Abort(errors.New("killed"))
	sender.Flush() // must not wait on a link that has ended
	if f, err := receiver.Receive(); f.Message != (note{"last"}) {
		t.Errorf("got %v, %v", f.Message, err)
	}
}

func TestFramesArriveWholeAndInOrder(t *testing.T) {
	links := map[string]func() (Link, Link){
		"pipe":   Pipe,
		"unix":   func() (Link, Link) { return unixPair(t) },
		"stream": func() (Link, Link) { a, b := net.Pipe(); return NewConn(a), NewConn(b) },
	}
	sizes := []int{0, 1, batchBytes, shareFrom - 1, shareFrom, 0, 3 * shareFrom, 5}
	for name, connect := range links {
		from, to := connect()
		for i, size := range sizes {
			body, err := Share(nil, bytes.Repeat([]byte{byte(i)}, size))
			if err != nil {
				t.Fatal(err)
			}
			from.Send(Frame{Message: note{strings.Repeat("é", size)}, Call: uint64(i), Client: 7, Body: body})
			body.Release()
		}
		from.Close()
		for i, size := range sizes {
			f, err := to.Receive()
			if err != nil {
				t.Fatalf("%s: %v", name, err)
			}
			data, err := f.Body.Read()
			if err != nil || f.Call != uint64(i) || f.Client != 7 || f.Message != (note{strings.Repeat("é", size)}) || !bytes.Equal(data, bytes.Repeat([]byte{byte(i)}, size)) {
				t.Errorf("%s: frame %d of %d bytes came as call %d with %d bytes, %v", name, i, size, f.Call, len(data), err)
			}
			files := f.Body.Files()
			f.Body.Release()
			if files != nil && name != "pipe" && files[0].Close() == nil {
				t.Errorf("%s: the last Release left a file open", name)
			}
		}
		if _, err := to.Receive(); !errors.Is(err, io.EOF) {
			t.Errorf("%s: after Close: %v", name, err)
		}
	}
}

func TestOnlyASilentPeerIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, beats := range []bool{true, false} {
			a, b := net.Pipe()
			watcher, peer := NewConn(a), NewConn(b)
			watcher.Watch(30 * time.Second)
			if beats {
				peer.SendHeartbeats(30 * time.Second)
			}
			began := time.Now()
			hangUp := time.AfterFunc(time.Hour, peer.Close)
			_, err := watcher.Receive()
			if took := time.Since(began); beats != (took == time.Hour) || !beats && (took > 30*time.Second || Why(err) != "silent for 30s") {
				t.Errorf("with beats %v, it ended after %s: %v", beats, took, err)
			}
			hangUp.Stop()
			peer.Close()
		}
	})
}

func TestAPeerIsNotBlamedForALateReader(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	peer, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer peer.Close()
	socket, _ := l.Accept()
	c := NewConn(socket)
	defer c.Close()
	c.liveness.listening.Store(true) // as for a reader that is waiting for its turn to run
	if c.peerSpoke() {
		t.Fatal("it has heard a peer that sent nothing")
	}
	peer.Write([]byte("ab"))
	socket.Read(make([]byte, 1)) // so the other byte is there too
	if !c.peerSpoke() {
		t.Error("it has missed what waits in the socket")
	}
}

func TestOnlyHoldersOfTheSecretMeet(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	go Accept(l, func(role Role) ([]byte, error) { return []byte(role), nil }, func(conn *Conn, role Role) {
		conn.Send(Frame{Message: note{string(role)}})
		conn.Close()
	})
	addrs := []string{l.Addr().String()}
	if _, err := Dial(context.Background(), addrs, []byte(AsUser), AsAgent); !errors.Is(err, ErrWrongSecret) {
		t.Errorf("with another role's secret: %v", err)
	}
	conn, err := Dial(context.Background(), addrs, []byte(AsAgent), AsAgent)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if f, err := conn.Receive(); f.Message != (note{string(AsAgent)}) {
		t.Errorf("got %v, %v", f.Message, err)
	}
}

type recording struct{ io.Reader }

func (recording) Write(p []byte) (int, error) { return len(p), nil }
func (recording) Close() error                { return nil }

func TestABatchDoesNotWaitForTheRestOfAFrame(t *testing.T) {
	frame, _ := appendHead(nil, Frame{Message: note{"hello"}}, 0, maxHeader)
	heartbeat, _ := appendHead(nil, Frame{Message: ping{}}, 0, maxHeader)
	from, to := io.Pipe()
	go to.Write(slices.Concat(frame, heartbeat, frame, frame[:len(frame)-1]))
	var sizes []int
	ServeBatches(NewConn(recording{from}), func(batch []Frame) {
		sizes = append(sizes, len(batch))
		to.Close()
	})
	if !slices.Equal(sizes, []int{2}) {
		t.Errorf("got batches of %v frames", sizes)
	}
}

// FuzzReceive checks that the frames which are accepted are no larger than the bytes that brought them, and do not
// depend on how those are split.
func FuzzReceive(f *testing.F) {
	head, _ := appendHead(nil, Frame{Message: note{"hello"}, Body: Bytes([]byte("body"))}, 0, maxHeader)
	f.Add(append(head, "body"...))
	f.Add(head)
	f.Add(slices.Concat(head, []byte("body"), head, []byte("next"), promise("unknown", 7, 0, 0)))
	f.Add(bytes.Repeat([]byte{0xff}, 64))
	f.Add([]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		receive := func(from io.Reader) (frames []string) {
			taken := 0
			ServeBatches(NewConn(recording{from}), func(batch []Frame) {
				for _, frame := range batch {
					body, err := frame.Body.Read()
					frame.Body.Release()
					taken += prefixSize + len(body)
					if taken > len(data) || frame.Message == nil || err != nil {
						t.Errorf("%d bytes gave the frame %+v, %v", len(data), frame, err)
					}
					frames = append(frames, fmt.Sprint(frame.Message, frame.Call, frame.Client, string(body)))
				}
			})
			return frames
		}
		whole, split := receive(bytes.NewReader(data)), receive(iotest.OneByteReader(bytes.NewReader(data)))
		if !slices.Equal(whole, split) {
			t.Errorf("at once %q, but byte by byte %q", whole, split)
		}
	})
}
