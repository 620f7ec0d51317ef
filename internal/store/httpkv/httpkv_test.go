package httpkv

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/muster/muster/internal/store"
)

func request(method, path, body string) string {
	return fmt.Sprintf("%s %s HTTP/1.1\r\nHost: h\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", method, path, len(body), body)
}

// exchange sends one request on a connection of its own, as Paddle does.
func exchange(t *testing.T, addr net.Addr, raw string) (head, body string) {
	t.Helper()
	conn, err := net.Dial("tcp", addr.String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(time.Minute))
	io.WriteString(conn, raw)
	conn.(*net.TCPConn).CloseWrite()
	reply, _ := io.ReadAll(conn) // a refusal may end in a reset
	head, body, _ = strings.Cut(string(reply), "\r\n\r\n")
	return head, body
}

func TestProtocol(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var reports atomic.Int32
	server := Serve(l, func(error) { reports.Add(1) })
	largest := strings.Repeat("v", store.MaxValueSize)

	for _, step := range []struct {
		name, request string
		status        int
		value         string
	}{
		{"absent", request("GET", "/_worker/0", ""), 404, ""},
		{"put", request("PUT", "/_worker/0", "first"), 200, ""},
		{"overwrite", request("PUT", "/_worker/0", "\x00\xff\r\n"), 200, ""},
		{"get", request("GET", "/_worker/0", ""), 200, "\x00\xff\r\n"},
		{"another scope", request("GET", "/_server/0", ""), 404, ""},
		{"escapes are not decoded", request("GET", "/_worker/%30", ""), 404, ""},
		{"delete", request("DELETE", "/_worker/0", ""), 200, ""},
		{"a deleted value stays", request("GET", "/_worker/0", ""), 200, "\x00\xff\r\n"},
		{"put nothing", request("PUT", "/a/empty", ""), 200, ""},
		{"an empty value counts", request("GET", "/a/empty", ""), 200, ""},
		{"put the largest", request("PUT", "/a/large", largest), 200, ""},
		{"too large", strings.TrimSuffix(request("PUT", "/a/large", largest+"v"), largest+"v"), 413, ""},
		{"too large, in chunks", "PUT /a/large HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n800001\r\n" + largest + "v\r\n0\r\n\r\n", 413, ""},
		{"cut short", strings.TrimSuffix(request("PUT", "/a/large", "abc"), "c"), 400, ""},
		{"refusals change nothing", request("GET", "/a/large", ""), 200, largest},
		{"long key", request("PUT", "/a/"+strings.Repeat("k", store.MaxKeySize), ""), 413, ""},
		{"one segment", request("GET", "/a", ""), 400, ""},
		{"three segments", request("PUT", "/a/b/c", ""), 400, ""},
		{"another method", request("POST", "/a/b", ""), 405, ""},
	} {
		before := reports.Load()
		head, body := exchange(t, l.Addr(), step.request)
		if !strings.HasPrefix(head, fmt.Sprint("HTTP/1.1 ", step.status)) ||
			!strings.Contains(head+"\r\n", fmt.Sprintf("\r\nContent-Length: %d\r\n", len(body))) {
			t.Errorf("%s: want status %d and a length, got %q", step.name, step.status, head)
		}
		refused := step.status != 200 && step.status != 404
		if refused != (reports.Load() > before) || !refused && body != step.value {
			t.Errorf("%s: body %.40q, with %d reports", step.name, body, reports.Load()-before)
		}
	}

	if head, _ := exchange(t, l.Addr(), request("GET", "/a/"+strings.Repeat("k", 2*MaxHeaderSize), "")); !strings.HasPrefix(head, "HTTP/1.1 431") {
		t.Errorf("a huge header got %q", head)
	}
	before := reports.Load()
	server.Close()
	if _, err := l.Accept(); err == nil || reports.Load() != before {
		t.Errorf("after Close, Accept gave %v, with %d reports", err, reports.Load()-before)
	}
}

func TestValuesOnTheirWayShareALimit(t *testing.T) {
	h := &handler{store: store.New(), report: func(error) {}}
	h.arriving.Store(maxArriving - 3)
	for value, want := range map[string]int{"abc": 200, "xyz": 200, "abcd": 503} {
		reply := httptest.NewRecorder()
		h.ServeHTTP(reply, httptest.NewRequest("PUT", "/a/b", strings.NewReader(value)))
		if reply.Code != want {
			t.Errorf("with room for 3 bytes, %q got %d", value, reply.Code)
		}
	}
}

// FuzzRequests checks any stream of requests against a map.
func FuzzRequests(f *testing.F) {
	f.Add(request("PUT", "/a/b", "v") + request("DELETE", "/a/b", "") + request("GET", "/a/b", "") + request("GET", "/a/c", ""))
	f.Add("PUT /a/b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nv\r\n0\r\n\r\n" + request("GET", "/a/b", ""))
	f.Add("PUT /a/b HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\nv")
	f.Add(request("GET", "http://h", "") + request("PUT", "/../..", "v") + request("OPTIONS", "*", ""))
	f.Fuzz(func(t *testing.T, stream string) {
		h, model := &handler{store: store.New(), report: func(error) {}}, map[string]string{}
		for requests := bufio.NewReader(strings.NewReader(stream)); ; {
			r, err := http.ReadRequest(requests)
			if err != nil {
				return
			}
			var sent bytes.Buffer
			r.Body = io.NopCloser(io.TeeReader(r.Body, &sent))
			reply := httptest.NewRecorder()
			h.ServeHTTP(reply, r)
			if r.Method == "PUT" && reply.Code == 200 {
				model[r.RequestURI] = sent.String()
			}
			value, present := model[r.RequestURI]
			if r.Method == "GET" && (present != (reply.Code == 200) || present && reply.Body.String() != value) {
				t.Fatalf("GET %q: %d %q, but it holds %q (%v)", r.RequestURI, reply.Code, reply.Body, value, present)
			}
			if h.store.Len() != len(model) || h.arriving.Load() != 0 {
				t.Fatalf("the store has %q after %s %q", h.store.Keys(), r.Method, r.RequestURI)
			}
		}
	})
}
