package agent

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/framework/hook"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	stackTime = 5 * time.Second
	// dumpPause ends a dump that has no other mark at its end.
	dumpPause = 100 * time.Millisecond
)

// dumper is how a Python worker gives its stacks: on a signal, through a pipe.
type dumper struct {
	pid    int
	signal syscall.Signal
	pipe   *os.File
}

// stack returns the rank's stacks by the best way that it offers, or says why there are none.
func (s subject) stack() string {
	awake := s.State != status.Stopped
	if stack := status.FromFaulthandler(s.dump); stack != "" {
		return stack
	}
	if d := s.member.dumper.Load(); d != nil && awake {
		if stack := status.FromFaulthandler(d.dump()); stack != "" {
			return stack
		}
	}
	for _, pid := range s.usage.PIDs {
		if awake {
			if stack := status.FromFaulthandler(hook.Dump(pid, pid)); stack != "" {
				return stack
			}
		}
		if path, _ := proc.Executable(pid); strings.HasPrefix(filepath.Base(path), "python") {
			return spy(pid)
		}
	}
	for _, p := range s.clients {
		if awake && p.pid != 0 {
			if stack := status.FromGo(p.dump()); stack != "" {
				return stack
			}
		}
	}
	if !awake {
		return "no stack: it cannot answer while it is stopped\n"
	}
	_, args := proc.Executable(s.usage.PIDs[len(s.usage.PIDs)-1])
	return fmt.Sprintf("no stack: it runs `%.200s`, which is neither Python nor a Go program that has called muster.Init\n", strings.Join(args, " "))
}

func newDumper(pid int, m proto.Enlist, body *wire.Blob) *dumper {
	if m.StackSignal == 0 || len(body.Files()) == 0 {
		return nil
	}
	syscall.SetNonblock(int(body.Files()[0].Fd()), true) // so that the copy takes deadlines
	pipe, err := proc.Dup(body.Files()[0])
	if err != nil {
		return nil
	}
	return &dumper{pid, m.StackSignal, pipe}
}

func (d *dumper) close() {
	if d != nil {
		d.pipe.Close()
	}
}

func (d *dumper) dump() string {
	d.read(time.Millisecond) // a dump that came too late
	syscall.Kill(d.pid, d.signal)
	return d.read(stackTime)
}

func (d *dumper) read(timeout time.Duration) string {
	var text bytes.Buffer
	for buf := make([]byte, 16<<10); text.Len() < 1<<20; timeout = dumpPause {
		d.pipe.SetReadDeadline(time.Now().Add(timeout))
		n, err := d.pipe.Read(buf)
		text.Write(buf[:n])
		if err != nil {
			break
		}
	}
	return text.String()
}

func (p *localClient) dump() string {
	select {
	case <-p.dumps: // one that came too late
	default:
	}
	p.link.Send(wire.Frame{Message: proto.Dump{}})
	select {
	case dump := <-p.dumps:
		return string(dump)
	case <-time.After(stackTime):
		return ""
	}
}

// spy has py-spy read a Python process, which it does without pausing it.
func spy(pid int) string {
	program, err := exec.LookPath("py-spy")
	if _, args := proc.Executable(pid); err != nil {
		program, err = exec.LookPath(filepath.Join(filepath.Dir(args[0]), "py-spy"))
	}
	if err != nil {
		return "no stack: install py-spy (pip install py-spy) beside this Python, or on the job's PATH\n"
	}
	ctx, cancel := context.WithTimeout(context.Background(), stackTime)
	defer cancel()
	var complaint strings.Builder
	command := exec.CommandContext(ctx, program, "dump", "--nonblocking", "--json", "--pid", strconv.Itoa(pid))
	command.Stderr = &complaint
	out, err := command.Output()
	if err == nil {
		var stack string
		if stack, err = status.FromPySpy(out); err == nil {
			return stack
		}
	}
	why := append(lastwords.Of(complaint.String()), err.Error())[0]
	if strings.Contains(strings.ToLower(complaint.String()), "permission") {
		why = "it may not read the process; allow that with `sysctl kernel.yama.ptrace_scope=0`, or SYS_PTRACE in a container"
	}
	return "no stack from py-spy: " + why + "\n"
}
