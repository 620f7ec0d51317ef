package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// ErrNoJob is the error of Enclosing in a process that muster did not start.
var ErrNoJob = errors.New("this process is not part of a muster job: " + proto.EnvSocket + " is not set")

// DialLink connects to an agent's socket.
func DialLink(ctx context.Context, socket string) (*wire.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the job: %w", err)
	}
	return wire.NewConn(conn), nil
}

// NoRank is who a client is that belongs to no gang, and names none.
var NoRank = job.Process{Rank: job.Nobody}

// Greet opens a session on a link.
func Greet(ctx context.Context, link wire.Link, as job.Process) (*Session, proto.Place, error) {
	s := New(link)
	place, err := s.Hello(ctx, as)
	if err != nil {
		s.Close()
		return nil, place, err
	}
	return s, place, nil
}

// Inside reports whether this process belongs to a job, and its rank there, which is job.Nobody in a driver.
func Inside() (rank int, inside bool) {
	rank, err := strconv.Atoi(os.Getenv(proto.EnvRank))
	if err != nil {
		rank = job.Nobody
	}
	return rank, os.Getenv(proto.EnvSocket) != "" && !Submitted()
}

// Submitted reports whether this process has a job's variables only because a rank or driver called sbatch or srun.
func Submitted() bool { return os.Getenv(proto.EnvJob) != "" && os.Getenv(proto.EnvSlurmTask) != "" }

// Enclosing opens a session with the job that this process belongs to.
func Enclosing(ctx context.Context) (*Session, proto.Place, error) { return EnclosingAs(ctx, Self()) }

// Self is who this process is in its job.
func Self() job.Process {
	rank, _ := Inside()
	attempt, _ := strconv.Atoi(os.Getenv(proto.EnvAttempt))
	return job.Process{Role: os.Getenv(proto.EnvRole), Rank: rank, Incarnation: attempt}
}

// EnclosingAs is Enclosing under another name.
func EnclosingAs(ctx context.Context, as job.Process) (*Session, proto.Place, error) {
	if _, inside := Inside(); !inside {
		return nil, proto.Place{}, ErrNoJob
	}
	link, err := DialLink(ctx, os.Getenv(proto.EnvSocket))
	if err != nil {
		return nil, proto.Place{}, err
	}
	return Greet(ctx, link, as)
}
