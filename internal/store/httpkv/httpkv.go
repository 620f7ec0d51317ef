// Package httpkv serves the key-value protocol through which Paddle's gloo contexts meet: PUT, GET and DELETE on
// /SCOPE/KEY.
//
// GET never waits, and clients poll. DELETE only says that the key's owner has finished: slower peers have yet to
// read the value, so it stays. Paddle's own server counts those requests to know when to exit; this one lives until
// it is closed. The limits are those of package store, MaxHeaderSize and maxArriving.
package httpkv

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/store"
)

// MaxHeaderSize bounds a request's line and headers.
const MaxHeaderSize = 2 * store.MaxKeySize

// maxArriving bounds the bytes of all values that are on their way in.
const maxArriving = store.MaxTotalSize

var errBusy = errors.New("unfinished requests hold too much memory")

// stallLimit is how long a client may take over a request or its reply, or stay idle.
const stallLimit = time.Minute

// A Server has a key space of its own.
type Server struct {
	http http.Server
	done chan struct{}
}

// Serve starts a server that owns l. report hears of each refused request, from any goroutine, since Paddle's client
// says nothing and repeats it for ever.
func Serve(l net.Listener, report func(error)) *Server {
	s := &Server{done: make(chan struct{}), http: http.Server{
		Handler:        &handler{store: store.New(), report: report},
		MaxHeaderBytes: MaxHeaderSize, ReadTimeout: stallLimit, WriteTimeout: stallLimit,
		ErrorLog: log.New(io.Discard, "", 0),
	}}
	go func() {
		defer close(s.done)
		if err := s.http.Serve(l); !errors.Is(err, http.ErrServerClosed) {
			report(err)
		}
	}()
	return s
}

// Close drops the clients and frees the port.
func (s *Server) Close() {
	s.http.Close()
	<-s.done
}

type handler struct {
	store    *store.Store
	report   func(error)
	arriving atomic.Int64
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	status, body, err := h.answer(r)
	if err != nil {
		h.report(err)
		body = []byte(err.Error() + "\n")
	}
	if status == http.StatusMethodNotAllowed {
		w.Header().Set("Allow", "GET, PUT, DELETE")
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Length", strconv.Itoa(len(body))) // else a large value would go in chunks
	w.WriteHeader(status)
	w.Write(body)
}

func (h *handler) answer(r *http.Request) (status int, body []byte, err error) {
	key := r.RequestURI // as sent: Paddle's server neither decodes nor cleans it
	if !strings.HasPrefix(key, "/") || strings.Count(key, "/") != 2 {
		return http.StatusBadRequest, nil, errors.New("a path must have the form /SCOPE/KEY")
	}
	switch r.Method {
	case http.MethodGet:
		if value, ok := h.store.Get(key); ok {
			return http.StatusOK, value, nil
		}
		return http.StatusNotFound, nil, nil
	case http.MethodPut:
		status, err := h.put(key, r)
		return status, nil, err
	case http.MethodDelete:
		return http.StatusOK, nil, nil
	}
	return http.StatusMethodNotAllowed, nil, errors.New("the methods are GET, PUT and DELETE")
}

func (h *handler) put(key string, r *http.Request) (status int, err error) {
	if r.ContentLength > store.MaxValueSize {
		return http.StatusRequestEntityTooLarge, fmt.Errorf("a value of %d bytes: the most is %d", r.ContentLength, store.MaxValueSize)
	}
	body := &meter{Reader: io.LimitReader(r.Body, store.MaxValueSize+1), total: &h.arriving}
	defer body.release()
	value, err := io.ReadAll(body)
	switch {
	case errors.Is(err, errBusy):
		return http.StatusServiceUnavailable, err
	case err != nil:
		return http.StatusBadRequest, errors.New("a value was cut short")
	}
	if err := h.store.Set(key, value); err != nil {
		return http.StatusRequestEntityTooLarge, err
	}
	return http.StatusOK, nil
}

// A meter adds what it reads to a total, and fails when that is over maxArriving.
type meter struct {
	io.Reader
	total *atomic.Int64
	read  int64
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.Reader.Read(p)
	m.read += int64(n)
	if m.total.Add(int64(n)) > maxArriving {
		return n, errBusy
	}
	return n, err
}

func (m *meter) release() { m.total.Add(-m.read) }
