package c10d

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/muster/muster/internal/store"
)

// encode lays fields out as the protocol does: a string has its length in front, and an int takes 64 bits.
func encode(fields ...any) []byte {
	var data []byte
	for _, field := range fields {
		switch f := field.(type) {
		case string:
			data = append(binary.LittleEndian.AppendUint64(data, uint64(len(f))), f...)
		case int:
			data = binary.LittleEndian.AppendUint64(data, uint64(f))
		default:
			data, _ = binary.Append(data, binary.LittleEndian, f)
		}
	}
	return data
}

const (
	ready    = byte(replyReady)
	canceled = byte(replyCanceled)
)

type peer struct {
	net.Conn
	t *testing.T
}

func (p peer) say(fields ...any) peer {
	p.t.Helper()
	if _, err := p.Write(encode(fields...)); err != nil {
		p.t.Errorf("sending %.40v: %v", fields, err)
	}
	return p
}

func (p peer) hear(fields ...any) peer {
	p.t.Helper()
	want := encode(fields...)
	got := make([]byte, len(want))
	if _, err := io.ReadFull(p, got); err != nil || !bytes.Equal(got, want) {
		p.t.Errorf("heard %.60q, %v; want %.60q", got, err, want)
	}
	return p
}

// sync returns when the server has carried out everything said so far, and shows that no other reply came first.
func (p peer) sync() peer {
	p.t.Helper()
	return p.say(opPing, uint32(0xF00DFACE)).hear(uint32(0xF00DFACE))
}

type fixture struct {
	*Server
	t       *testing.T
	reports chan error
}

func start(t *testing.T, rounds int, stallLimit time.Duration) fixture {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	f := fixture{t: t, reports: make(chan error, 10)}
	f.Server = serve(l, Options{Rounds: rounds, Report: func(err error) { f.reports <- err }}, stallLimit)
	t.Cleanup(func() {
		f.Close()
		if len(f.reports) > 0 {
			t.Errorf("unexpected report: %v", <-f.reports)
		}
	})
	return f
}

func (f fixture) dial() peer {
	conn, err := net.Dial("tcp", f.listener.Addr().String())
	if err != nil {
		f.t.Fatal(err)
	}
	f.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	return peer{conn, f.t}
}

func (f fixture) connect() peer { return f.dial().say(opValidate, uint32(magic)).sync() }

func (f fixture) wantReport(cause string) {
	f.t.Helper()
	select {
	case err := <-f.reports:
		if !strings.Contains(err.Error(), cause) {
			f.t.Errorf("report %q, want %q", err, cause)
		}
	case <-time.After(time.Minute):
		f.t.Fatalf("no report of %q", cause)
	}
}

// until waits for a state of the server that no reply announces.
func (f fixture) until(reached func() bool) {
	f.t.Helper()
	for deadline := time.Now().Add(time.Minute); !reached(); runtime.Gosched() {
		if time.Now().After(deadline) {
			f.t.Fatal("the server never reached the state")
		}
	}
}

func (f fixture) untilWaiting(n int) {
	f.t.Helper()
	f.until(func() bool { return len(f.Waits()) == n })
}

func (f fixture) untilClients(n int) {
	f.t.Helper()
	f.until(func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return len(f.clients) == n
	})
}

func TestRequests(t *testing.T) {
	f := start(t, 0, stallLimit)
	p := f.connect()
	big := strings.Repeat("0123456789abcdef", store.MaxValueSize/16)
	p.say(opGet, "a").hear("")
	p.say(opMultiSet, 2, "a", "1", "b", big, opMultiGet, 3, "a", "b", "a").hear("1", big, "1")
	p.say(opAppend, "a", "2x", opAdd, "a", -20, opGet, "a").hear(-8, "-8")
	p.say(opCompareSet, "c", "x", "y", opCheck, 2, "a", "c").hear("x", byte(replyMissing))
	p.say(opCompareSet, "c", "", "y", opCompareSet, "c", "x", "z", opCompareSet, "c", "y", "z").hear("y", "y", "z")
	p.say(opQueuePush, "q", "i", opCheck, 1, "q", opQueueLen, "q", opNumKeys).hear(ready, 1, 3)
	p.say(opQueuePop, "q", opQueuePop, "q").hear(1, "i", 0)
	p.say(opDelete, "a", opDelete, "b", opDelete, "b", opListKeys).hear(1, 1, 0, 1, "c")
	if got := f.Requests(); got != 23 {
		t.Errorf("counted %d requests", got)
	}
}

func TestOldNumbering(t *testing.T) {
	f := start(t, 0, stallLimit)
	f.dial().say(opSet-1, "k", "v", opWait-1, 1, "k", opGet-1, "k").hear(ready, "v")
	f.dial().say(opAdd-1, memberKey, 1, opWait-1, 1, "never", opCancelWait-1).hear(1, canceled)
}

func TestWaitsListsWhatIsMissing(t *testing.T) {
	f := start(t, 0, stallLimit)
	waiter, writer := f.connect(), f.connect()
	waiter.say(opWait, 2, "a", "b")
	f.untilWaiting(1)
	writer.say(opSet, "a", "").sync()
	if w := f.Waits()[0]; w.Peer.String() != waiter.LocalAddr().String() || !slices.Equal(w.Keys, []string{"b"}) {
		t.Errorf("wait: %+v", w)
	}
	writer.say(opSet, "b", "")
	waiter.hear(ready).sync()
	f.untilWaiting(0)
}

func TestNothingFollowsACancellation(t *testing.T) {
	f := start(t, 0, stallLimit)
	waiter, writer := f.connect(), f.connect()
	for i := range 500 {
		key := fmt.Sprint(i)
		waiter.say(opWait, 1, key)
		writer.say(opSet, key, "")
		waiter.say(opCancelWait)
		first := make([]byte, 1)
		_, _ = waiter.Read(first)
		if first[0] == replyReady {
			waiter.hear(canceled)
		}
		writer.sync()
		waiter.sync()
	}
}

func TestAClientThatLeftTakesNoQueuedItem(t *testing.T) {
	f := start(t, 0, stallLimit)
	gone := f.connect().say(opWait, 1, "q")
	f.untilWaiting(1)
	waiter := f.connect().say(opWait, 1, "q")
	f.untilWaiting(2)
	gone.Close()
	f.untilClients(1)
	f.connect().say(opQueuePush, "q", "item")
	waiter.hear(ready)
}

func TestBarrier(t *testing.T) {
	f := start(t, 0, stallLimit)
	f.connect().say(opBarrier, "b", 4, opCancelWait).hear(canceled) // stays counted
	first, second := f.connect().say(opBarrier, "b", 4), f.connect().say(opBarrier, "b", 4)
	f.untilWaiting(2)
	last := f.connect().say(opBarrier, "b", 4).hear(ready)
	first.hear(ready)
	second.hear(ready)
	last.say(opBarrier, "b", 4, opGet, "b").hear(ready, "5")
	last.say(opBarrier, "b", 7, opCancelWait).hear(canceled)
}

func TestRounds(t *testing.T) {
	f := start(t, 2, stallLimit)
	join := func(place int) peer { return f.connect().say(opAdd, memberKey, 1).hear(place) }
	old := join(1).say(opSet, "k", "first").sync()
	join(2).say(opGet, "k").hear("first")

	alone := join(1).say(opGet, "k", opSet, "k", "second").hear("").sync() // the first round was full
	old.say(opGet, "k").hear("first").Close()
	f.connect().say(opGet, "k").hear("second").Close()
	f.untilClients(2)
	join(2).say(opGet, "k").hear("second") // neither departure was of this round's members
	alone.say(opGet, "k").hear("second")

	join(1).say(opSet, "k", "third").sync().Close()
	f.untilClients(3)
	join(1).say(opGet, "k").hear("") // the third round lost a member
}

func TestWithoutRoundsKeysLast(t *testing.T) {
	f := start(t, 0, stallLimit)
	for place := 1; place <= 3; place++ {
		f.connect().say(opAdd, memberKey, 1).hear(place).Close()
		f.untilClients(0)
	}
}

func TestBadClientsAreDroppedWithAReason(t *testing.T) {
	f := start(t, 0, stallLimit)
	for cause, request := range map[string][]any{
		"unknown request 19":            {opBarrier + 1},
		"key of length 8193":            {opGet, store.MaxKeySize + 1},
		"value of length 8388609":       {opSet, "k", store.MaxValueSize + 1},
		"list of keys of length 131073": {opWait, maxKeys + 1},
		"not a 64-bit integer":          {opSet, "k", "abc", opAdd, "k", 1},
	} {
		p := f.connect().say(request...)
		f.wantReport(cause)
		if rest, _ := io.ReadAll(p); len(rest) > 0 {
			t.Errorf("%s: answered %q", cause, rest)
		}
	}
	for _, opening := range [][]byte{[]byte("GET / HTTP/1.1\r\n"), encode(opValidate, uint32(magic+1))} {
		f.dial().say(opening)
		f.wantReport("not a TCPStore client")
	}
}

func TestUnfinishedRequestsShareABudget(t *testing.T) {
	f := start(t, 0, stallLimit)
	f.mu.Lock()
	f.budget.limit = 3*bufferSize + 4*store.WaitOverhead
	f.mu.Unlock()
	long := strings.Repeat("x", bufferSize)
	waiter := f.connect().say(opWait, 2, long, long)
	f.untilWaiting(1)
	for _, request := range [][]any{{opMultiSet, 9, long, long}, {opSet, "k", store.MaxValueSize}} {
		f.connect().say(request...)
		f.wantReport("unfinished requests would hold more than")
	}
	writer := f.connect().say(opSet, long, "")
	waiter.hear(ready)
	for range 3 { // all of it is free again, and after each request
		writer.say(opCheck, 3, long, long, long).hear(ready)
	}
}

func TestStalledClientsAreDroppedWhileOthersGoOn(t *testing.T) {
	f := start(t, 0, 200*time.Millisecond)
	idle, waiter := f.connect(), f.connect().say(opWait, 1, "go")
	f.connect().say(opSet, "k", 100, byte(1))
	const crowd = 2000
	var wg sync.WaitGroup
	for range crowd {
		p := f.connect()
		wg.Go(func() { p.say(opBarrier, "b", crowd).hear(ready) })
	}
	wg.Wait()
	f.wantReport("in the middle of a request")
	idle.say(opSet, "go", "")
	waiter.hear(ready)
}

func TestAClientThatDoesNotReadHoldsUpNobody(t *testing.T) {
	f := start(t, 0, time.Second)
	big := strings.Repeat("x", store.MaxValueSize)
	writer := f.connect().say(opSet, "big", big).sync()
	f.connect().say(opMultiGet, 8, "big", "big", "big", "big", "big", "big", "big", "big")
	writer.say(opSet, "k", "v", opGet, "k").hear("v")
	f.wantReport("in the middle of a reply")
	writer.sync()
}

func TestAWaitEndsBehindRepliesThatFillTheSocket(t *testing.T) {
	f := start(t, 0, stallLimit)
	big := strings.Repeat("x", store.MaxValueSize)
	writer := f.connect().say(opSet, "big", big).sync()
	waiter := f.connect().say(opGet, "big", opWait, 1, "k")
	writer.say(opSet, "k", "").sync()
	waiter.hear(big, ready).sync()
}

func TestCloseEndsWaits(t *testing.T) {
	f := start(t, 0, stallLimit)
	p := f.connect().say(opWait, 1, "never")
	f.untilWaiting(1)
	f.Close()
	if _, err := p.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("read %v, want EOF", err)
	}
}
