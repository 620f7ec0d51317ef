package proto

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/netip"
	"reflect"
	"testing"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
)

type stream struct {
	io.Reader
	io.Writer
}

func (stream) Close() error { return nil }

func decode(frame []byte) (any, error) {
	conn := wire.NewConn(stream{bytes.NewReader(frame), io.Discard})
	defer conn.Close()
	f, err := conn.Receive()
	return f.Message, err
}

func encode(message any) []byte {
	var frame bytes.Buffer
	conn := wire.NewConn(stream{Writer: &frame})
	conn.Send(wire.Frame{Message: message})
	conn.Close()
	<-conn.Done()
	return frame.Bytes()
}

// FuzzMessages checks that an agent can pass on whatever it can decode. If it could not, one client would break the
// link of a whole machine.
func FuzzMessages(f *testing.F) {
	const prefixSize = 28
	exit := job.Exit{Process: job.Process{Rank: 1}, Code: 2, Signal: 9, Tail: "words"}
	command := job.Command{Args: []string{"a", "\xff"}, Env: []string{"A=1"}, Dir: "/"}
	for _, message := range []any{
		Join{Version: 1, Node: job.Node{Host: "a"}, Addrs: []netip.Addr{netip.MustParseAddr("fe80::1%eth0")}},
		Welcome{Job: "j", NodeTimeout: 1e9}, job.LocalView{Worker: command, Ports: map[string]int{"torch": 1}},
		job.Cleared{Exits: []job.Exit{exit}}, job.End{Verdict: job.Verdict{Culprit: &exit, Lines: []string{"why"}}},
		Hello{Version: 1}, Place{Command: []string{"a"}}, Set{Space: PMISpace, Key: []byte("k")}, Wait{Keys: [][]byte{{1}}},
		Peers{Key: []byte("k"), Blocks: []Block{{}}}, Left{Ranks: []Error{{Kind: KindTimeout, Ranks: job.RankSet{1}}}},
		Open{Worker: command}, Submit{Name: "f", Ranks: job.RankSet{0}, Timeout: 1}, Result{Error: "e"}, OK{},
		Batch{Requests: []Batched{{Call: Call{1, 2}, Set: &Set{Key: []byte("k")}, Value: []byte("v")}}}, Acks{Calls: []Call{{1, 2}}},
		Probed{Connections: map[int]int{1: 2}}, Progress{What: "w", For: 1.5},
		status.Status{Age: 1.5, Pool: &status.Pool{}, Ranks: []status.Rank{{CPU: 0.5, Wait: &status.Wait{}}}},
	} {
		f.Add(encode(message)[prefixSize:])
	}
	f.Add([]byte(`Progress {"For":1e308}`))
	f.Fuzz(func(t *testing.T, header []byte) {
		prefix := make([]byte, prefixSize)
		binary.LittleEndian.PutUint32(prefix, uint32(len(header)))
		message, err := decode(append(prefix, header...))
		if err != nil {
			return
		}
		passed, err := decode(encode(message))
		want, _ := json.Marshal(message)
		if got, _ := json.Marshal(passed); err != nil || reflect.TypeOf(passed) != reflect.TypeOf(message) || !bytes.Equal(got, want) {
			t.Errorf("%q is %+v, but was passed on as %+v, %v", header, message, passed, err)
		}
	})
}
