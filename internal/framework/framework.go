// Package framework knows what each framework expects of its launcher: the variables of a rank, the services on
// the leader's host, and any helper process. The rest of muster reaches them through hooks, and names no framework.
//
// To add one, write a file that fills in a framework, and list that in all.
package framework

import (
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/muster/muster/internal/job"
)

// A framework is a set of hooks, any of which may be nil.
type framework struct {
	name     string
	optional bool // a user may ask for it with --framework
	unasked  bool // every job gets it, unless it has an exclusive one
	// exclusive: it sets the others up by itself, and their variables would mislead it.
	exclusive bool

	prepare func(spec *job.Spec, env []string, nested bool) error // on every agent, before it joins
	serve   func(*Services) error                                 // on the leader's host, for each attempt
	// rootPort names the port that serve holds for a server of rank 0's, if it holds one.
	rootPort func(job.Spec) string

	jobEnv    func(spec job.Spec, env []string, scratch string) []string // of every process
	driverEnv func(env []string) []string
	command   func(Rank, job.Command) job.Command // of a rank
	sidecar   func(Rank, job.Command) job.Command // from rank 0's, if prepare has added such a role
	lastError func(Rank) (traceback string, at time.Time)
}

var all = []framework{torch, paddle, mindSpore, jax, tensorRT}

// Optional lists the frameworks that a user may ask for.
func Optional() (names []string) {
	for _, f := range all {
		if f.optional {
			names = append(names, f.name)
		}
	}
	return names
}

// of returns the frameworks of a job.
func of(spec job.Spec) []framework {
	asked := func(f framework) bool { return slices.Contains(spec.Frameworks, f.name) }
	exclusive := slices.ContainsFunc(all, func(f framework) bool { return f.exclusive && asked(f) })
	return slices.DeleteFunc(slices.Clone(all), func(f framework) bool { return !asked(f) && (exclusive || !f.unasked) })
}

// Prepare completes a description from the user's variables, and adds the sidecars. nested says that the variables
// are another job's.
func Prepare(spec *job.Spec, env []string, nested bool) error {
	for _, f := range of(*spec) {
		spec.FixedRankZero = spec.FixedRankZero || !f.unasked // its cluster meets at rank 0, or beside it
		if f.prepare == nil {
			continue
		}
		if err := f.prepare(spec, env, nested); err != nil {
			return err
		}
	}
	return nil
}

// JobEnv adds what the frameworks expect in every child of an agent. scratch is a private folder that goes with the
// job, however that ends.
func JobEnv(spec job.Spec, env []string, scratch string) []string {
	for _, f := range of(spec) {
		if f.jobEnv != nil {
			env = f.jobEnv(spec, env, scratch)
		}
	}
	return env
}

// DriverEnv removes what the frameworks do not expect in a driver.
func DriverEnv(spec job.Spec, env []string) []string {
	for _, f := range of(spec) {
		if f.driverEnv != nil {
			env = f.driverEnv(env)
		}
	}
	return env
}

// Rank is one rank of an attempt.
type Rank struct {
	job.LocalView
	Spec    job.Spec
	Gang    job.Role
	Rank    int
	Scratch string // a folder for the attempt's small files
}

// Local is the rank's number on its host.
func (r Rank) Local() int { return r.LocalFirst + r.Rank - r.First }

// Command adds to the gang's program what the frameworks expect to find in this rank.
func (r Rank) Command(program job.Command) job.Command {
	for _, f := range of(r.Spec) {
		if f.command != nil {
			program = f.command(r, program)
		}
	}
	return program
}

// Sidecar returns the command of the helper that runs beside rank 0, which r is.
func (r Rank) Sidecar(program job.Command) job.Command {
	for _, f := range of(r.Spec) {
		if f.sidecar != nil {
			program = f.sidecar(r, program)
		}
	}
	return program
}

// LastError returns the traceback that a framework has kept in a file for this rank, if one has, and when it did.
func (r Rank) LastError() (traceback string, at time.Time) {
	for _, f := range of(r.Spec) {
		if f.lastError != nil && traceback == "" {
			traceback, at = f.lastError(r)
		}
	}
	return traceback, at
}

// withEnv makes a command hook of a function that only sets variables.
func withEnv(set func(Rank, []string) []string) func(Rank, job.Command) job.Command {
	return func(r Rank, program job.Command) job.Command {
		program.Env = set(r, program.Env)
		return program
	}
}

// endpoint is the host:port of a service on the leader's host.
func (r Rank) endpoint(name string) string {
	return net.JoinHostPort(r.Leader, strconv.Itoa(r.Ports[name]))
}

// rootEndpoint is that of a server beside rank 0.
func (r Rank) rootEndpoint(name string) string {
	return net.JoinHostPort(r.Root, strconv.Itoa(r.Ports[name]))
}

func always(name string) func(job.Spec) string { return func(job.Spec) string { return name } }

func number(key string, value int) string { return key + "=" + strconv.Itoa(value) }
