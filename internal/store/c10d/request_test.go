package c10d

import (
	"bufio"
	"bytes"
	"io"
	"runtime"
	"testing"
	"testing/iotest"

	"github.com/muster/muster/internal/store"
)

func TestMemoryFollowsWhatArrives(t *testing.T) {
	promise := encode(opValidate, uint32(magic), opMultiSet, maxKeys, "k", store.MaxValueSize, byte(1))
	d := decoder{in: bufio.NewReaderSize(bytes.NewReader(promise), bufferSize), held: &claim{budget: &budget{limit: maxHeld}}}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for d.decode(new(request)) == nil {
	}
	runtime.ReadMemStats(&after)
	if spent := after.TotalAlloc - before.TotalAlloc; spent > 100<<10 || d.err != io.ErrUnexpectedEOF {
		t.Errorf("%d bytes of request cost %d, and ended with %v", len(promise), spent, d.err)
	}
}

// replay serves a stream of requests. It returns how many there were, and the length of all replies.
func replay(t *testing.T, requests io.Reader) (uint64, int) {
	var replies bytes.Buffer
	socket := struct {
		io.Reader
		io.Writer
	}{requests, &replies}
	s := &Server{rounds: rounds{current: newRound()}, budget: budget{limit: 16 << 10}}
	c := newClient(s, conn{socket: socket})
	c.conn.yield = func(struct{}) bool {
		c.conn.readable = true
		return true
	}
	for err := error(nil); err == nil; {
		c.conn.readable = true
		err = c.serve(bufio.NewReaderSize(&c.conn, bufferSize), new(request))
	}
	c.endWait()
	if s.budget.used != c.arriving.bytes || s.budget.used > s.budget.limit {
		t.Errorf("the budget is %+v, and the unfinished request has %d bytes", s.budget, c.arriving.bytes)
	}
	return c.server.Requests(), replies.Len() + len(c.conn.out)
}

func FuzzServeIgnoresHowBytesAreSplit(f *testing.F) {
	hello := encode(opValidate, uint32(magic), opPing, uint32(1))
	f.Add(encode(hello, opAdd, memberKey, 1, opSet, "k", " +1x", opAdd, "k", 1, opWait, 2, "k", "l", opCancelWait))
	f.Add(encode(hello, opMultiSet, 1, "k", "v", opAppend, "k", "w", opCompareSet, "k", "vw", "", opMultiGet, 1, "k"))
	f.Add(encode(hello, opQueuePush, "q", "v", opCheck, 1, "q", opQueueLen, "q", opQueuePop, "q", opDelete, "q"))
	f.Add(encode(hello, opBarrier, "b", 2, opBarrier, "b", 2, opListKeys, opNumKeys))
	f.Add(encode(opSet-1, "k", string(make([]byte, bufferSize+1)), opGet-1, "k"))
	f.Fuzz(func(t *testing.T, input []byte) {
		requests, replied := replay(t, bytes.NewReader(input))
		if r, n := replay(t, iotest.OneByteReader(bytes.NewReader(input))); r != requests || n != replied {
			t.Errorf("%d requests and %d bytes of reply at once, but %d and %d byte by byte", requests, replied, r, n)
		}
	})
}
