package ssh

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	// maxLogins may be under way at once. By default an sshd, which may be the jump host of them all, drops some
	// callers while it has ten that have yet to log in, and every caller while it has a hundred.
	maxLogins = 64
	// A login that was dropped so is tried again after about firstPause, then twice that, and so on up to lastPause.
	firstPause, lastPause = 100 * time.Millisecond, 4 * time.Second
)

// shells runs the ssh processes.
type shells struct {
	keeper  *proc.Keeper
	console *output.Console
	timeout time.Duration // for a silent agent
	slots   chan struct{}

	mu  sync.Mutex
	all []*shell // by the keeper's id
}

// shell is one ssh process.
type shell struct {
	stderr *output.Stream
	tail   output.Tail
	ended  chan struct{}
	how    string // it ended
}

func (s *shells) handleReport(report any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch r := report.(type) {
	case proc.Started:
		if r.Failure != nil {
			s.all[r.ID].end(r.Failure.Message)
		}
	case proc.Ended:
		s.all[r.ID].end("ssh " + job.Exit{Code: r.Code, Signal: r.Signal}.How())
	}
}

// start returns a shell with its stdin and stdout.
func (s *shells) start(args []string) (*shell, stdio, error) {
	theirIn, ourIn, err1 := os.Pipe()
	ourOut, theirOut, err2 := proc.Pipe()
	ourErr, theirErr, err3 := proc.Pipe()
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, stdio{}, err
	}
	sh := &shell{ended: make(chan struct{})}
	// Until the agent greets, what ssh says is only kept for the verdict.
	sh.stderr = output.Relay(ourErr, nil, &sh.tail)
	command := job.Command{Args: args, Env: environ.Without(os.Environ(), proto.EnvSecret)}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keeper.Spawn(proc.Process{ID: len(s.all), Command: command, Detached: true}, theirIn, theirOut, theirErr)
	s.all = append(s.all, sh)
	return sh, stdio{ourOut, ourIn}, nil
}

func (sh *shell) end(how string) {
	sh.how = how
	close(sh.ended)
}

// await reports whether the shell has ended by the deadline.
func (sh *shell) await(deadline time.Time) bool {
	select {
	case <-sh.ended:
		return true
	case <-time.After(time.Until(deadline)):
		return false
	}
}

// failure says how a shell ended, in its own words if it left any.
func (sh *shell) failure() string {
	sh.stderr.Flush()
	tail, _ := sh.tail.Read()
	words := lastwords.Of(tail)
	if len(words) == 0 {
		return sh.how
	}
	// When PAM refuses the user, or a jump host finds no target, ssh ends with "Connection closed", after the reason.
	last := len(words) - 1
	if hungUp(words[last]) {
		last = max(0, last-2)
	}
	return fmt.Sprintf("%s: %s", sh.how, strings.TrimSpace(strings.Join(words[last:], "; ")))
}

// login is the route to a host by ssh.
type login struct {
	*shells
	name    string
	command []string
	shell   *shell // the latest
}

func (l *login) connect() (*wire.Conn, error) {
	for pause := firstPause; ; pause *= 2 {
		conn, err := l.try()
		if err == nil || pause > lastPause || !serverBusy(l.explain(err)) {
			return conn, err
		}
		l.shell.stderr.Close()
		time.Sleep(pause/2 + rand.N(pause))
	}
}

// serverBusy recognises a server that is too busy to let ssh log in: it hangs up and gives no reason.
func serverBusy(why string) bool { return hungUp(why) && !mentions(why, "denied", "open failed") }

func hungUp(why string) bool {
	return mentions(why, "Connection closed by", "Connection reset by", "_exchange_identification")
}

func mentions(text string, phrases ...string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(text, phrase) })
}

func (l *login) try() (*wire.Conn, error) {
	l.slots <- struct{}{}
	defer func() { <-l.slots }()
	sh, stream, err := l.start(l.command)
	if err != nil {
		return nil, err
	}
	l.shell = sh
	reader := bufio.NewReader(stream.ReadCloser)
	for {
		line, err := reader.ReadSlice('\n')
		if string(line) == greeting {
			break
		}
		if err != nil && err != bufio.ErrBufferFull {
			stream.Close()
			return nil, err
		}
	}
	sh.stderr.Flush()
	sh.stderr.Redirect(l.console.Err.Named(l.name))
	stream.ReadCloser = struct {
		io.Reader
		io.Closer
	}{reader, stream.ReadCloser}
	conn := wire.NewConn(stream)
	conn.Watch(l.timeout)
	return conn, nil
}

func (l *login) explain(err error) string {
	if !errors.Is(err, io.EOF) || !l.shell.await(time.Now().Add(time.Second)) {
		return wire.Why(err)
	}
	return l.shell.failure()
}
