package framework

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/acl"
	"github.com/muster/muster/internal/store/c10d"
)

// Site is where an attempt's services run.
type Site struct {
	Spec    job.Spec
	Role    job.Role
	Plan    job.Plan
	Held    map[string]int        // by rank 0's agent, if that is not the leader's: see HoldPorts
	Addrs   []string              // where the ranks of each of the plan's shares are reached
	Host    string                // to listen on; empty for every address
	Allowed func(netip.Addr) bool // the gang's addresses
	Notice  func(string)          // may be called from any goroutine
}

// Services is what the leader's host offers to one attempt.
type Services struct {
	Ports map[string]int // becomes job.LocalView.Ports
	Addrs []string       // becomes job.LocalView.Addrs
	Store *Store         // nil unless muster hosts a framework's store

	// Obstacle says why the ranks cannot be replaced one by one, if they cannot.
	Obstacle string

	site    Site
	closers []func()
}

// Store is what the leader needs of a framework's store in order to tell who waits in it.
type Store struct {
	Name             string // in a sentence
	Port             int
	Waits            func() []c10d.Wait
	Requests         func() uint64
	interrupt, reset func()
	// Ranks that have loaded Library and sleep, though the store has had no request, get the Hint.
	Library, Hint string
}

// Serve takes the ports that the job's frameworks need, and starts the servers that muster runs for them.
func Serve(site Site) (*Services, error) {
	s := &Services{Ports: map[string]int{}, site: site}
	for _, f := range of(site.Spec) {
		if !f.unasked { // its ranks form a cluster of its own making
			s.Obstacle = "the ranks are set up for " + f.name + ", which no new process can join"
		}
		if f.serve == nil {
			continue
		}
		if err := f.serve(s); err != nil {
			s.Close()
			return nil, err
		}
	}
	return s, nil
}

// listen takes a port for a server of ours. Its clients cannot authenticate, so only the gang may reach it.
func (s *Services) listen(name string, want int) (net.Listener, error) {
	l, err := port.Listen(s.site.Host, want, s.site.Spec.Ports)
	if err != nil {
		return nil, err
	}
	s.Ports[name] = port.Of(l)
	full := func(err error) {
		s.site.Notice(fmt.Sprintf("clients of port %d (%s) are turned away, as %v", port.Of(l), name, err))
	}
	return acl.Listener(port.OnBothLoopbacks(l), s.site.Allowed, full), nil
}

// hold takes a port for a server of the framework's own.
func (s *Services) hold(name string, want int) error {
	if held := s.site.Held[name]; held != 0 {
		s.Ports[name] = held
		return nil
	}
	held, err := port.Hold(want, s.site.Spec.Ports)
	if err == nil {
		s.Ports[name] = held.Port
		s.closers = append(s.closers, func() { held.Close() })
	}
	return err
}

// HoldPorts takes, on an agent that does not lead, the ports that each gang's rank 0 would need there. Of several gangs,
// only the first begins on the leader's host. They stay taken until release is called.
func HoldPorts(spec job.Spec) (byRole map[string]map[string]int, release func(), err error) {
	all := &Services{site: Site{Spec: spec}}
	if spec.Nodes == 1 || len(spec.Gangs()) == 1 {
		return nil, all.Close, nil
	}
	byRole = map[string]map[string]int{}
	for _, gang := range spec.Gangs() {
		all.Ports = map[string]int{}
		for _, f := range of(spec) {
			if f.rootPort != nil && f.rootPort(spec) != "" && err == nil {
				err = all.hold(f.rootPort(spec), 0)
			}
		}
		byRole[gang.Name] = all.Ports
	}
	return byRole, all.Close, err
}

// Interrupt makes the servers fail their clients until Resume, from which on they are empty. Their ports stay.
func (s *Services) Interrupt() {
	if s.Store != nil {
		s.Store.interrupt()
	}
}

// Resume ends an Interrupt.
func (s *Services) Resume() {
	if s.Store != nil {
		s.Store.reset()
	}
}

// Close stops the servers and frees the ports.
func (s *Services) Close() {
	for _, closer := range s.closers {
		closer()
	}
}
