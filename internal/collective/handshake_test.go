package collective

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"testing"
)

// recording is a peer that says the same whatever it is told.
type recording struct {
	net.Conn
	said io.Reader
}

func (r recording) Read(b []byte) (int, error)  { return r.said.Read(b) }
func (r recording) Write(b []byte) (int, error) { return len(b), nil }

func FuzzGreetingWithoutTheKey(f *testing.F) {
	for rank := range uint32(3) {
		greeting, _ := binary.Append(nil, binary.LittleEndian, hello{Protocol: [8]byte([]byte(protocol)), Rank: rank, Size: 2})
		f.Add(append(greeting, make([]byte, 32)...))
	}
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	e := &Endpoint{config: Config{Size: 2, Key: []byte("a key")}}
	f.Fuzz(func(t *testing.T, said []byte) {
		if _, err := e.handshake(recording{said: bytes.NewReader(said)}, -1); err == nil {
			t.Fatal("it was admitted")
		}
	})
}
