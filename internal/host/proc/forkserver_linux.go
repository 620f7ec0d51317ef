package proc

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// A forkServer is a process that makes others by forking, in place of our exec. It is known by its process group,
// since it may hand its work on to a fork of itself.
//
// Its standard streams are one socket, on which it may write lines for the user. One that begins with "cold " says
// why it is about to exit. For each process:
//
//  1. We send it a new socket, and write a forkRequest there.
//  2. It forks twice, so that we adopt the new process. That leaves the server's group, and writes its pid.
//  3. We note it as a child, and only then send it its files, which is its cue to run. If we close the socket
//     instead, it exits.
type forkServer struct {
	command job.Command
	cpus    int // libraries size their thread pools by how many it has
	group   int
	control *net.UnixConn
	ended   chan struct{}
	why     string // it ended; to be read after that
	served  bool   // ever
	used    bool   // since the last sweep
}

type forkRequest struct {
	Args, Env [][]byte
	CPUs      []int
	Detached  bool
	ExtraFile int // its number
}

// fork is a process that a server has been asked for.
type fork struct {
	server   *forkServer
	conn     *net.UnixConn
	pid      int // 0 if it failed; to be read once it is answered
	answered bool
	retried  bool
}

// serverFor returns a process's server, which it starts if need be. One that failed before it had served stays in
// the list, and is not started again.
func (t *processTree) serverFor(p Process) *forkServer {
	for _, s := range t.servers {
		if c := p.ForkServer; s.cpus == len(p.CPUs) && s.command.Dir == c.Dir && slices.Equal(s.command.Args, c.Args) && slices.Equal(s.command.Env, c.Env) {
			return s
		}
	}
	s := &forkServer{command: *p.ForkServer, cpus: len(p.CPUs), ended: make(chan struct{}), why: "its parent has died"}
	t.servers = append(t.servers, s)
	if err := s.start(p.CPUs); err != nil {
		s.why = err.Error()
		close(s.ended)
		return s
	}
	go func() {
		defer close(s.ended)
		defer s.control.Close()
		for lines := bufio.NewScanner(s.control); lines.Scan(); {
			if why, last := strings.CutPrefix(lines.Text(), "cold "); last {
				s.why = why
			} else {
				t.report(ForkNote{Text: lines.Text()})
			}
		}
	}()
	return s
}

func (s *forkServer) start(cpus []int) error {
	control, theirs, err := wire.SocketPair()
	if err != nil {
		return err
	}
	defer theirs.Close()
	pid, failure := spawn(Process{Command: s.command, CPUs: cpus}, []*os.File{theirs, theirs, theirs})
	if failure != nil {
		control.Close()
		return errors.New(failure.Message)
	}
	s.control, s.group = control, pid
	return nil
}

// runs is false once the server's socket has closed, after which the number of its group may become another's.
func (s *forkServer) runs() bool {
	select {
	case <-s.ended:
		return false
	default:
		return true
	}
}

func (s *forkServer) end() {
	if s.runs() {
		syscall.Kill(-s.group, syscall.SIGKILL)
		s.control.Close()
		<-s.ended
	}
}

// endServers ends and forgets the servers that match.
func (t *processTree) endServers(match func(*forkServer) bool) {
	t.servers = slices.DeleteFunc(t.servers, func(s *forkServer) bool {
		if !match(s) {
			return false
		}
		s.end()
		return true
	})
}

// isServer reports whether a child is in a server's group.
func (t *processTree) isServer(pid int) bool {
	group, _ := unix.Getpgid(pid)
	return slices.ContainsFunc(t.servers, func(s *forkServer) bool { return s.runs() && s.group == group })
}

// requestFork asks for a process. The answer comes to t.forked.
func (t *processTree) requestFork(p Process) *fork {
	s := t.serverFor(p)
	s.used = true
	f := &fork{server: s}
	conn, theirs, err := wire.SocketPair()
	if err != nil {
		f.answered = true
		return f
	}
	f.conn = conn
	request := forkRequest{CPUs: p.CPUs, Detached: p.Detached}
	env := p.Command.Env
	if p.ExtraFile != "" {
		request.ExtraFile = 3 + len(passedDown())
		env = append(slices.Clip(env), p.ExtraFile+"="+strconv.Itoa(request.ExtraFile))
	}
	request.Args, request.Env = asBytes(p.Command.Args), asBytes(env)
	go func() {
		if s.control != nil {
			sendFiles(s.control, theirs)
		}
		theirs.Close()
		json.NewEncoder(conn).Encode(request)
		if _, err := fmt.Fscanln(conn, &f.pid); err != nil {
			select {
			case <-s.ended: // so that its reason is known
			case <-time.After(time.Second):
			}
		}
		t.forked <- f
	}()
	return f
}

// runForked lets an answered fork run, and reports whether the order is dealt with. If not, it is to be run again: the
// fork has been replaced by another, or by none.
func (t *processTree) runForked(o *spawnOrder, files *wire.Blob) bool {
	f, s := o.fork, o.fork.server
	defer f.cancel()
	if f.pid > 0 && isChild(unix.P_PID, f.pid) && sendFiles(f.conn, files.Files()...) == nil {
		files.Release()
		s.served = true
		t.forking++
		t.started(spawned{Started: Started{ID: o.ID, PID: f.pid}})
		return true
	}
	if s.served {
		t.endServers(func(other *forkServer) bool { return other == s })
	}
	if s.served && !f.retried {
		o.fork = t.requestFork(o.Process)
		o.fork.retried = true
		return false
	}
	s.end()
	t.report(ForkNote{Text: s.why, Cold: true})
	o.fork, o.ForkServer = nil, nil
	return false
}

func (f *fork) cancel() {
	if f != nil && f.conn != nil {
		f.conn.Close()
	}
}

func sendFiles(conn *net.UnixConn, files ...*os.File) error {
	fds := make([]int, len(files))
	for i, file := range files {
		fds[i] = int(file.Fd())
	}
	_, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	return err
}

// asBytes keeps JSON from replacing what is not UTF-8.
func asBytes(words []string) (all [][]byte) {
	for _, word := range words {
		all = append(all, []byte(word))
	}
	return all
}
