// Package monitor serves a job's health and metrics over HTTP. It is a client of its agent, and only ever reads.
package monitor

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/store/acl"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	requestTime = 10 * time.Second
	// maxConnections keeps idle clients from using up the descriptors that the ranks need. The oldest is closed at
	// once, or stalled ones would fail the probes, and Kubernetes would end the job.
	maxConnections = 64
)

// Server answers from the start, so that an agent which waits for its leader does not look dead.
type Server struct {
	http        http.Server
	allRanks    bool
	socket      atomic.Pointer[string]
	connections *acl.Limiter
	inspections singleflight.Group
}

// Listen starts a server. Its metrics cover all the job's ranks, or only those of its own agent.
func Listen(addr string, allRanks bool) (*Server, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("--http: %w", err)
	}
	s, routes := &Server{allRanks: allRanks, connections: acl.NewLimiter(maxConnections, 0)}, http.NewServeMux()
	routes.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	routes.Handle("GET /healthz", s.probe(func(st status.Status) bool { return st.Healthy }))
	routes.Handle("GET /readyz", s.probe(func(st status.Status) bool { return st.Ready }))
	routes.HandleFunc("GET /metrics", s.metrics)
	s.http = http.Server{
		Handler: routes, ConnState: s.limit, ErrorLog: log.New(io.Discard, "", 0),
		ReadTimeout: requestTime, WriteTimeout: 2 * requestTime, MaxHeaderBytes: 16 << 10,
	}
	go s.http.Serve(listener)
	return s, nil
}

func (s *Server) limit(conn net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		s.connections.Admit(conn)
	case http.StateClosed:
		s.connections.Release(conn)
	}
}

// Attach tells the server where its agent listens.
func (s *Server) Attach(socket string) { s.socket.Store(&socket) }

// Close stops it.
func (s *Server) Close() { s.http.Close() }

// inspect lets requests that come together share one inspection.
func (s *Server) inspect(depth proto.Depth) (status.Status, error) {
	socket := s.socket.Load()
	if socket == nil {
		return status.Status{Healthy: true, Diagnosis: "waiting for the leader"}, nil
	}
	result, err, _ := s.inspections.Do(fmt.Sprint(depth), func() (any, error) {
		ctx, cancel := context.WithTimeout(context.Background(), requestTime)
		defer cancel()
		link, err := client.DialLink(ctx, *socket)
		if err != nil {
			return nil, err
		}
		session, _, err := client.Greet(ctx, link, client.NoRank)
		if err != nil {
			return nil, err
		}
		defer session.Close()
		return client.Ask[status.Status](ctx, session, proto.Inspect{Depth: depth, Own: !s.allRanks})
	})
	st, _ := result.(status.Status)
	return st, err
}

// probe gives no reason, which might quote a rank, since anybody may ask.
func (s *Server) probe(passes func(status.Status) bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if st, err := s.inspect(proto.Leader); err != nil || !passes(st) {
			http.Error(w, "no: `muster status` says why", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}

func (s *Server) metrics(w http.ResponseWriter, _ *http.Request) {
	st, err := s.inspect(proto.Processes)
	if err != nil {
		http.Error(w, "the job does not answer", http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	st.WriteMetrics(w)
}
