// Package framework knows what each framework expects of its launcher: the variables of a rank, the services on
// the leader's machine, and any helper process.
package framework

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/muster/muster/internal/host/port"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/acl"
	"github.com/muster/muster/internal/store/c10d"
)

// The names in job.Spec.Frameworks.
const (
	Paddle    = "paddle"
	MindSpore = "mindspore"
	JAX       = "jax"
	TensorRT  = "trtllm" // only its drop-in asks for it
)

// Optional lists the frameworks that a user may ask for. PyTorch is served unasked.
var Optional = []string{Paddle, MindSpore, JAX}

// A preparation is what one framework needs: services on the leader's machine, and variables in each rank.
type preparation struct {
	serve func(*Services) error
	env   func(Rank, []string) []string
}

func preparations(spec job.Spec) []preparation {
	// TensorRT-LLM sets torch up by itself, and torchrun's variables would send it to a store that is not its own.
	if uses(spec, TensorRT) {
		return nil
	}
	all := []preparation{{(*Services).serveTorch, Rank.torchEnv}}
	if uses(spec, Paddle) {
		all = append(all, preparation{(*Services).servePaddle, Rank.paddleEnv})
	}
	if uses(spec, MindSpore) {
		all = append(all, preparation{(*Services).serveMindSpore, Rank.mindSporeEnv})
	}
	if uses(spec, JAX) {
		all = append(all, preparation{(*Services).serveJAX, Rank.jaxEnv})
	}
	return all
}

func uses(spec job.Spec, name string) bool { return slices.Contains(spec.Frameworks, name) }

// Site is where an attempt's services run.
type Site struct {
	Spec    job.Spec
	Plan    job.Plan
	Addrs   []string              // where the ranks of each of the plan's shares are reached
	Host    string                // to listen on; empty for every address
	Allowed func(netip.Addr) bool // the gang's addresses
	Notice  func(string)          // may be called from any goroutine
}

// Services is what the leader's machine offers to one attempt.
type Services struct {
	Ports map[string]int // becomes job.Attempt.Ports
	Addrs []string       // becomes job.Attempt.Addrs
	Torch *c10d.Server   // nil unless muster hosts torch's store

	site    Site
	closers []func()
}

// Serve takes the ports that the job's frameworks need, and starts the servers that muster runs for them.
func Serve(site Site) (*Services, error) {
	s := &Services{Ports: map[string]int{}, site: site}
	for _, p := range preparations(site.Spec) {
		if err := p.serve(s); err != nil {
			s.Close()
			return nil, err
		}
	}
	return s, nil
}

// listen takes a port for a server of ours. Its clients cannot authenticate, so it is fenced.
func (s *Services) listen(name string, want int) (net.Listener, error) {
	l, err := port.Listen(s.site.Host, want, s.site.Spec.Ports)
	if err != nil {
		return nil, err
	}
	s.Ports[name] = port.Of(l)
	crowded := func(err error) {
		s.site.Notice(fmt.Sprintf("clients of port %d (%s) are turned away, as %v", port.Of(l), name, err))
	}
	return acl.Listener(l, s.site.Allowed, crowded), nil
}

// hold takes a port for a server of the framework's own.
func (s *Services) hold(name string, want int) error {
	held, err := port.Hold(want, s.site.Spec.Ports)
	if err == nil {
		s.Ports[name] = held.Port
		s.closers = append(s.closers, func() { held.Close() })
	}
	return err
}

// Close stops the servers and frees the ports.
func (s *Services) Close() {
	for _, closer := range s.closers {
		closer()
	}
}

// Rank is one rank of an attempt.
type Rank struct {
	job.Attempt
	Spec    job.Spec
	Rank    int
	Scratch string // a folder for the attempt's small files
}

// Local is the rank's number on its machine.
func (r Rank) Local() int { return r.LocalFirst + r.Rank - r.First }

// Command adds to the job's program what the frameworks expect to find in this rank.
func (r Rank) Command(program job.Command) job.Command {
	for _, p := range preparations(r.Spec) {
		program.Env = p.env(r, program.Env)
	}
	if r.Spec.Torchrun != nil {
		program.Args = r.torchrunArgs(program.Args)
	}
	return program
}

// Sidecar returns the helper process that runs beside rank 0, which r is, or the zero Command if none is needed.
func (r Rank) Sidecar(program job.Command) job.Command {
	if uses(r.Spec, MindSpore) {
		return r.scheduler(program)
	}
	return job.Command{}
}

// endpoint is the host:port of a service on the leader's machine.
func (r Rank) endpoint(name string) string {
	return net.JoinHostPort(r.Leader, strconv.Itoa(r.Ports[name]))
}

func number(key string, value int) string { return key + "=" + strconv.Itoa(value) }
