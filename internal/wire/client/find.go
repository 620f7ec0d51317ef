package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// probeTime is how long a job may take to answer before it counts as unreachable.
const probeTime = 3 * time.Second

// Job is a live job of this user's.
type Job struct {
	proto.Place
	// Err says why a job that has a record does not answer. Place is then from the record.
	Err    error
	dial   func(context.Context) (*wire.Conn, error)
	remote bool // dial leads to the leader itself
}

// Link makes a new connection to the job.
func (j Job) Link(ctx context.Context) (*wire.Conn, error) {
	if j.Err != nil {
		return nil, j.Err
	}
	return j.dial(ctx)
}

// Attach is Link for a client. The error that ends the link may wrap a [proto.Error] that says why.
func (j Job) Attach(ctx context.Context) (wire.Link, error) {
	conn, err := j.Link(ctx)
	if err != nil || !j.remote {
		return conn, err
	}
	return &leaderLink{Conn: conn, host: j.Host}, nil
}

// leaderLink names a lost leader, as an agent does for its clients.
type leaderLink struct {
	*wire.Conn
	host    string
	greeted bool // until then, a leader that hangs up may just have come to the end of its job
}

func (l *leaderLink) Receive() (wire.Frame, error) {
	f, err := l.Conn.Receive()
	if err == nil {
		l.greeted = true
	} else if l.greeted || errors.Is(err, wire.ErrSilent) {
		err = leaderLost{proto.LeaderLost(diagnose.LeaderLost(l.host, wire.Why(err))), err}
	}
	return f, err
}

type leaderLost struct {
	reason proto.Error
	cause  error
}

func (e leaderLost) Error() string   { return e.reason.Message }
func (e leaderLost) Unwrap() []error { return []error{e.reason, e.cause} }

// Open starts a session with the job, as a client that is no rank.
func (j Job) Open(ctx context.Context) (*Session, error) { return j.OpenRole(ctx, "") }

// OpenRole is Open for a client of one gang.
func (j Job) OpenRole(ctx context.Context, role string) (*Session, error) {
	link, err := j.Attach(ctx)
	if err != nil {
		return nil, err
	}
	s, _, err := Greet(ctx, link, job.Process{Role: role, Rank: job.Nobody})
	return s, err
}

func (j *Job) probe(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	link, err := j.dial(ctx)
	if err == nil {
		var s *Session
		var place proto.Place
		if s, place, err = Greet(ctx, link, NoRank); err == nil {
			s.Close()
			j.Place = place
		}
	}
	if err != nil {
		j.Err = fmt.Errorf("job %s on %s does not answer: %w", j.Job, j.Host, err)
	}
}

func atSocket(socket string) Job {
	return Job{dial: func(ctx context.Context) (*wire.Conn, error) { return DialLink(ctx, socket) }}
}

func fromRecord(r state.Record) Job {
	j := atSocket(r.Socket)
	j.Place = proto.Place{
		Job: r.Job, Name: r.Name, Mode: job.Mode(r.Mode), Host: r.Host, Age: time.Since(r.Started),
		Command: r.Command, Nodes: r.Nodes, Size: r.Ranks,
	}
	j.remote = !r.Writer.Local()
	if j.remote {
		j.dial = func(ctx context.Context) (*wire.Conn, error) {
			if len(r.Leader) == 0 {
				return nil, errors.New("a job on one machine can be reached from that machine only")
			}
			key, err := state.Key()
			if err != nil {
				return nil, err
			}
			conn, err := wire.Dial(ctx, r.Leader, key, wire.AsUser)
			if err == nil && r.NodeTimeout >= time.Millisecond {
				conn.Watch(r.NodeTimeout)
			}
			return conn, err
		}
	}
	return j
}

func probeAll(ctx context.Context, jobs []Job) {
	var wg sync.WaitGroup
	for i := range jobs {
		wg.Go(func() { jobs[i].probe(ctx) })
	}
	wg.Wait()
}

// Jobs lists, oldest first, the jobs that have an agent on this host or a record in the state folder.
func Jobs(ctx context.Context) []Job { return find(ctx, func(proto.Place) bool { return true }) }

func find(ctx context.Context, wanted func(proto.Place) bool) []Job {
	var local, recorded []Job
	for _, socket := range state.LocalSockets() {
		local = append(local, atSocket(socket))
	}
	probeAll(ctx, local)
	seen := map[string]bool{}
	local = slices.DeleteFunc(local, func(j Job) bool {
		skip := j.Err != nil || seen[j.Job] || !wanted(j.Place)
		seen[j.Job] = true
		return skip
	})
	for _, record := range state.Records() {
		if j := fromRecord(record); !seen[j.Job] && wanted(j.Place) {
			recorded = append(recorded, j)
		}
	}
	probeAll(ctx, recorded)
	recorded = slices.DeleteFunc(recorded, func(j Job) bool { return errors.Is(j.Err, os.ErrNotExist) }) // just ended
	return slices.SortedFunc(slices.Values(append(local, recorded...)), func(a, b Job) int { return cmp.Compare(b.Age, a.Age) })
}

// ErrAmbiguous follows the number of jobs in an error of Find.
var ErrAmbiguous = errors.New("jobs match, so name one by its id")

// Find returns the job with this id or name. Without one, it is the enclosing job, else the user's only job.
func Find(ctx context.Context, name string) (Job, error) {
	if _, inside := Inside(); name == "" && inside {
		j := atSocket(os.Getenv(proto.EnvSocket))
		j.Job = os.Getenv(proto.EnvJob)
		j.probe(ctx)
		return j, j.Err
	}
	jobs := find(ctx, func(p proto.Place) bool { return name == "" || p.Job == name || p.Name == name })
	if live := slices.DeleteFunc(slices.Clone(jobs), func(j Job) bool { return j.Err != nil }); len(live) > 0 {
		jobs = live
	}
	switch {
	case len(jobs) == 1:
		return jobs[0], jobs[0].Err
	case len(jobs) == 0 && name == "":
		return Job{}, errors.New("no job is running")
	case len(jobs) == 0:
		return Job{}, fmt.Errorf("no running job has the id or name %q; `muster ps` lists them", name)
	}
	ids := make([]string, len(jobs))
	for i, j := range jobs {
		ids[i] = j.Job
	}
	return Job{}, fmt.Errorf("%d %w: %s", len(jobs), ErrAmbiguous, strings.Join(ids, ", "))
}
