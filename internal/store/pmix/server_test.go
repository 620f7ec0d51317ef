package pmix

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/muster/muster/internal/job"
)

// The real clients are tested in test/test_mpi.py. These tests are for what those never send.

// recorder is a backend that notes its calls. Its worlds have two ranks on one host, and a third on another.
type recorder struct {
	mu    sync.Mutex
	calls []string
}

func (r *recorder) note(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls = append(r.calls, fmt.Sprintf(format, args...))
}

func (r *recorder) noted() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.calls)
}

func (r *recorder) Init()                         {}
func (r *recorder) Close()                        {}
func (r *recorder) Finalize()                     { r.note("finalize") }
func (r *recorder) Abort(code int)                { r.note("abort %d", code) }
func (r *recorder) Print(text string)             { r.note("print %s", text) }
func (r *recorder) Notice(err error)              { r.note("notice %v", err) }
func (r *recorder) RemoveAtEnd(pattern string)    { r.note("remove %s", pattern) }
func (r *recorder) Barrier(context.Context) error { r.note("barrier"); return nil }

func (r *recorder) Put(context.Context, string, []byte) error           { return nil }
func (r *recorder) Publish(context.Context, string, []byte, bool) error { return nil }
func (r *recorder) Unpublish(context.Context, string) error             { return ErrAbsent }

func (r *recorder) Describe(_ context.Context, world int) (job.MPIWorld, error) {
	return job.MPIWorld{Number: world, Blocks: []job.MPIBlock{{Count: 2, Host: "a"}, {Count: 1, Host: "b", HostNumber: 1}}}, nil
}

func (r *recorder) GetIn(ctx context.Context, _ int, key string, wait bool) ([]byte, error) {
	return r.Lookup(ctx, key, wait)
}

func (r *recorder) Lookup(ctx context.Context, _ string, wait bool) ([]byte, error) {
	if !wait {
		return nil, ErrAbsent
	}
	<-ctx.Done()
	return nil, ctx.Err()
}

func (r *recorder) Fence(_ context.Context, tag string, members []job.MPIRanks) (int, error) {
	r.note("%s %v", tag, members)
	return 1, nil
}

func (r *recorder) Spawn(ctx context.Context, apps []job.App) (job.MPIWorld, error) {
	r.note("spawn %v", apps)
	return r.Describe(ctx, 2)
}

func admitTo(b Backend) Admit {
	world := &World{Job: "j", Number: 1}
	return func(namespace string, rank int) (*World, Backend, error) {
		if namespace != Namespace("j", 1) || rank > 1 {
			return nil, nil, errors.New("no such rank")
		}
		return world, b, nil
	}
}

func frame(order binary.AppendByteOrder, tag uint32, body []byte) []byte {
	var header []byte
	for _, word := range []uint32{0, tag, uint32(len(body)), 0} {
		header = order.AppendUint32(header, word)
	}
	return append(header, body...)
}

func greeting(rank int, encoding string) []byte {
	body := append(encoder("native\x00").uint32(0), "\x00muster-j@1\x00"...)
	return frame(binary.NativeEndian, 0, append(body.uint32(rank), "4.2.2\x00"+encoding+"\x00\x01hash\x00"...))
}

func request(code byte) encoder { return append(encoder{}.field(), code) }

func (e encoder) framed() []byte { return frame(binary.BigEndian, 7, e) }

func (e encoder) procs(procs ...proc) encoder {
	e = e.list(len(procs))
	for _, p := range procs {
		e = e.proc(p)
	}
	return e
}

func (e encoder) info(key string, t dataType) encoder { return e.string(key).uint32(0).kind(t) }

func (e encoder) int(n int) encoder { return e.kind(typeInt32).uint32(n) }

func getRequest(rank int) encoder {
	return request(4).field().string("muster-j@1").field().uint32(rank)
}

func spawnRequest(key, value string) encoder {
	e := request(9).list(0).list(1).string("/bin/prog").int(2).string("prog").string("a b")
	return e.uint32(1).string("K=V").string("/here").int(3).size(1).info(key, typeString).string(value)
}

func nested(depth int) encoder {
	e := request(3).list(0).list(1).info("k", typeArray)
	for range depth {
		e = e.kind(typeArray).size(1)
	}
	return e.kind(typeBool).size(0)
}

// connect returns a client that has sent its greeting, and a function that waits for what Serve returns.
func connect(t *testing.T, admit Admit, greeting []byte) (net.Conn, status, func() error) {
	ours, theirs := net.Pipe()
	served := make(chan error, 1)
	go func() { served <- Serve(theirs, admit) }()
	t.Cleanup(func() { ours.Close() })
	go ours.Write(greeting)
	reply := make([]byte, 8)
	io.ReadAtLeast(ours, reply, 4)
	return ours, status(binary.BigEndian.Uint32(reply)), func() error { return <-served }
}

func ask(t *testing.T, conn net.Conn, request encoder) status {
	t.Helper()
	conn.Write(request.framed())
	header := make([]byte, headerSize)
	if _, err := io.ReadFull(conn, header); err != nil {
		t.Fatal(err)
	}
	d := &decoder{rest: make([]byte, binary.BigEndian.Uint32(header[8:]))}
	io.ReadFull(conn, d.rest)
	return status(d.field().number(4))
}

var (
	all1, all2 = proc{"muster-j@1", allRanks}, proc{"muster-j@2", allRanks}
	exchanges  = map[string]struct {
		request encoder
		reply   status
		calls   []string
	}{
		"a fence of every rank is a barrier": {
			request(3).procs(proc{"muster-j@1", 2}, proc{"muster-j@1", 0}, proc{"muster-j@1", 1}).list(0), success, []string{"barrier"}},
		"members are a set": {
			request(10).procs(proc{"muster-j@2", 1}, all1, proc{"muster-j@2", 0}, proc{"muster-j@2", 1}).list(0), success,
			[]string{"connect [{1 } {2 0-1}]"}},
		"a fence with a rank too many": {request(3).procs(proc{"muster-j@1", 3}).list(0), notFound, nil},
		"another job": {
			request(10).procs(all2, proc{"muster-k@1", 0}).list(0), notSupported,
			[]string{"notice PMIx connect: reaching the processes of another job is not supported"}},
		"a get that must not wait": {append(getRequest(2).list(1).info("pmix.immediate", typeBool), 1), notFound, nil},
		"a get with a timeout":     {getRequest(2).list(1).info("pmix.timeout", typeInt).int(1), timedOut, nil},
		"an unknown command":       {request(99), notSupported, []string{"notice PMIx command 99: this request is not supported"}},
		"an unknown type": {
			request(3).list(0).list(1).info("k", 500), notSupported, []string{"notice PMIx fence: a value of PMIx's type 500 is not supported"}},
		"abort": {request(1).field().uint32(9).field().string("why").list(0), success, []string{"print why", "abort 9"}},
		"files are named as they are": {
			request(18).list(0).list(1).info("pmix.reg.cleanup", typeString).string("/a/*,relative"), success, []string{`remove /a/\*`}},
		"spawn in a folder": {spawnRequest("pmix.wdir", "sub"), success, []string{"spawn [{{[/bin/prog a b] [K=V] /here/sub} 3 []}]"}},
		"spawn on hosts":    {spawnRequest("pmix.host", "a,b"), success, []string{"spawn [{{[/bin/prog a b] [K=V] /here} 3 [a b]}]"}},
		"spawn on new hosts": {
			spawnRequest("pmix.addhost", "c"), notSupported, []string{`notice PMIx spawn: the info key "add-host" is not supported`}},
	}
)

func TestRequests(t *testing.T) {
	for name, c := range exchanges {
		t.Run(name, func(t *testing.T) {
			b := &recorder{}
			conn, _, _ := connect(t, admitTo(b), greeting(0, "v3"))
			if reply := ask(t, conn, c.request); reply != c.reply || !slices.Equal(b.noted(), c.calls) {
				t.Errorf("status %d after %q, want %d after %q", reply, b.noted(), c.reply, c.calls)
			}
		})
	}
}

func TestARequestThatWaitsHoldsUpNoOther(t *testing.T) {
	conn, _, _ := connect(t, admitTo(&recorder{}), greeting(0, "v3"))
	conn.Write(getRequest(2).list(0).framed())
	if reply := ask(t, conn, request(5)); reply != success {
		t.Errorf("status %d", reply)
	}
}

func TestClientsThatAreTurnedAway(t *testing.T) {
	admit := admitTo(&recorder{})
	connect(t, admit, greeting(0, "v3"))
	for cause, greeting := range map[string][]byte{
		`with the encoding "v20"`:    greeting(1, "v20"),
		"no such rank":               greeting(2, "v3"),
		"a second process of rank 0": greeting(0, "v3"),
		"ends too soon":              frame(binary.NativeEndian, 0, []byte("native")),
		"over the limit":             frame(binary.NativeEndian, 0, make([]byte, maxGreeting+1)),
	} {
		_, reply, served := connect(t, admit, greeting)
		if err := served(); reply == success || !strings.Contains(fmt.Sprint(err), cause) {
			t.Errorf("status %d and %v, want %q", reply, err, cause)
		}
	}
}

func TestClientsThatAreDropped(t *testing.T) {
	for cause, input := range map[string][]byte{
		"over the limit":       encoder{}.uint32(0).uint32(7).uint32(maxMessage + 1).uint32(0),
		"abort: a message end": request(1).field().uint32(9).field().uint32(1 << 30).framed(),
		"fence: a message end": request(3).list(1 << 30).framed(),
		"two lengths":          request(3).field().size(1).uint32(2).framed(),
		"nested too deeply":    nested(maxDepth).framed(),
		"are unanswered":       bytes.Repeat(getRequest(2).list(0).framed(), maxUnanswered+1),
	} {
		b := &recorder{}
		conn, _, served := connect(t, admitTo(b), greeting(0, "v3"))
		conn.Write(input)
		if err := served(); !strings.Contains(fmt.Sprint(err), cause) || b.noted() != nil {
			t.Errorf("%v after %q, want %q", err, b.noted(), cause)
		}
	}
}

// script is a client that has said all that it will say. It checks each reply but the first, which has no header.
type script struct {
	io.Reader
	greeted bool
}

func (s *script) Close() error { return nil }

func (s *script) Write(reply []byte) (int, error) {
	if s.greeted && int(binary.BigEndian.Uint32(reply[8:])) != len(reply)-headerSize {
		panic(fmt.Sprintf("a reply whose length is not its header's: %x", reply)) // the test may be over
	}
	s.greeted = true
	return len(reply), nil
}

func FuzzGreeting(f *testing.F) {
	f.Add(append(greeting(0, "v3"), request(0).framed()...))
	f.Fuzz(func(_ *testing.T, input []byte) {
		_ = Serve(&script{Reader: bytes.NewReader(input)}, admitTo(&recorder{}))
	})
}

func FuzzRequest(f *testing.F) {
	for _, c := range exchanges {
		f.Add([]byte(c.request))
	}
	f.Add([]byte(nested(2)))
	f.Add([]byte(append(append(request(2).field(), 1).field(), 1).bytes([]byte("pairs"))))
	f.Add([]byte(request(6).field().uint32(0).list(1).info("name", typeString).string("port")))
	f.Add([]byte(request(7).field().uint32(0).field().size(1).field().string("name").list(0)))
	f.Add([]byte(request(24).field().string("group").procs(all1).list(0)))
	f.Fuzz(func(t *testing.T, body []byte) {
		b := &recorder{}
		err := Serve(&script{Reader: bytes.NewReader(append(greeting(0, "v3"), encoder(body).framed()...))}, admitTo(b))
		if err != nil && b.noted() != nil {
			t.Errorf("a request that was refused with %q has done %q", err, b.noted())
		}
	})
}
