package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

func debugCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "debug [JOB] [RANK]",
		Short: "Run pdb in a rank that waits at breakpoint()",
		Long: "Run pdb in a rank that waits at breakpoint(). RANK is a number, or ROLE:NUMBER, and may be left out when only one waits. After `continue`, " +
			"it stays for that rank's next breakpoint. Ctrl-D leaves the rank as it is; pdb's `quit` makes it fail.",
		Args:              cobra.MaximumNArgs(2),
		ValidArgsFunction: completeJob,
		RunE: func(command *cobra.Command, args []string) error {
			found, rank, err := findRank(command.Context(), args)
			if err != nil {
				return err
			}
			session, err := found.Open(command.Context())
			if err != nil {
				return failed(err)
			}
			defer session.Close()
			return failed(runDebugger(command.Context(), session, rank))
		},
	}
}

// findRank takes a lone number, or NAME:RANK, for a rank, unless a job has that id or name.
func findRank(ctx context.Context, args []string) (_ client.Job, rank proto.Debug, _ error) {
	name, rank := "", proto.Debug{Rank: job.Nobody}
	if len(args) > 0 {
		name = args[0]
	}
	if len(args) == 2 {
		var valid bool
		if rank, valid = parseRank(args[1]); !valid {
			return client.Job{}, rank, fmt.Errorf("RANK is a number from 0 up, not %q", args[1])
		}
	}
	found, err := client.Find(ctx, name)
	if lone, valid := parseRank(name); err != nil && len(args) == 1 && valid && lone.Rank < job.MaxRanks {
		rank = lone
		found, err = client.Find(ctx, "")
	}
	return found, rank, failed(err)
}

func parseRank(label string) (_ proto.Debug, valid bool) {
	role, rank := job.CutRole(label)
	number, err := strconv.ParseUint(rank, 10, 31)
	return proto.Debug{Role: role, Rank: int(number)}, err == nil
}

// debugger joins this process's stdin and stdout to a rank's pdb.
type debugger struct {
	session     *client.Session
	rank        job.Process
	asked       *proto.Prompt // that awaits a line
	promptLine  string
	inPdb       bool // the rank has not continued
	interrupted bool // since the last prompt
}

func runDebugger(ctx context.Context, session *client.Session, rank proto.Debug) error {
	frames, over := make(chan wire.Frame), make(chan struct{})
	defer close(over)
	session.Handle(func(f wire.Frame) {
		select {
		case frames <- f:
		case <-over:
		}
	})
	reply, err := client.Ask[proto.Debugging](ctx, session, rank)
	if err != nil {
		return err
	}
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt)
	d := &debugger{session: session, rank: job.Process{Role: reply.Role, Rank: reply.Rank}, inPdb: true}
	lines, ahead := readLines(), []string(nil) // a line is read ahead, since the end of input matters while the rank runs
	for {
		input := lines
		if len(ahead) > 0 {
			input = nil
		}
		goOn := true
		select {
		case f := <-frames:
			goOn = d.receive(f)
		case line := <-input:
			ahead = append(ahead, line)
		case <-interrupts:
			goOn = d.interrupt()
		case <-session.Done():
			return d.ended()
		}
		if goOn && len(ahead) > 0 && (d.asked != nil || !d.inPdb && ahead[0] == "") {
			goOn, ahead = d.enter(ahead[0]), nil
		}
		if !goOn {
			return nil
		}
	}
}

// readLines gives "" for each end of input, which a terminal may follow with more.
func readLines() <-chan string {
	lines := make(chan string)
	go func() {
		for stdin := bufio.NewReader(os.Stdin); ; {
			line, _ := stdin.ReadString('\n')
			lines <- line
		}
	}()
	return lines
}

func (d *debugger) say(what string) {
	fmt.Fprintf(os.Stderr, "muster: %s %s\n", d.rank.FullName(), what)
}

func (d *debugger) receive(f wire.Frame) (goOn bool) {
	defer f.Body.Release()
	switch m := f.Message.(type) {
	case proto.Prompt:
		text, _ := f.Body.Read()
		os.Stdout.Write(text)
		d.inPdb, d.asked = true, nil
		if m.Input {
			d.asked, d.promptLine, d.interrupted = &m, string(text[bytes.LastIndexByte(text, '\n')+1:]), false
		} else {
			d.session.Send(wire.Frame{Message: proto.Answer{Number: m.Number}})
		}
	case proto.Resumed:
		d.inPdb, d.asked = false, nil
		if m.Exited {
			d.say("has exited")
			return false
		}
		d.say("has left the breakpoint; waiting for its next one, or for Ctrl-D")
	}
	return true
}

// enter passes a line on. The end of input would make pdb quit and the whole job fail, so it ends this command instead,
// unless it is for a prompt within pdb, such as that of `interact`.
func (d *debugger) enter(line string) (goOn bool) {
	switch {
	case d.asked == nil:
		return false
	case line == "" && strings.HasSuffix(d.promptLine, "(Pdb) "):
		fmt.Println()
		d.say("stays at the breakpoint")
		return false
	}
	d.session.Send(wire.Frame{Message: proto.Answer{Number: d.asked.Number}, Body: wire.Bytes([]byte(line))})
	d.asked = nil
	return true
}

// interrupt is Ctrl-C: it drops the line, or interrupts the command, or else ends this one.
func (d *debugger) interrupt() (goOn bool) {
	fmt.Println()
	switch {
	case d.asked != nil:
		fmt.Print(d.promptLine)
	case d.inPdb && !d.interrupted:
		d.interrupted = true
		d.session.Send(wire.Frame{Message: proto.StopCommand{}})
	default:
		return false
	}
	return true
}

// ended is no failure if the rank had been let go.
func (d *debugger) ended() error {
	if err := d.session.Err(); d.asked != nil || errors.Is(err, wire.ErrSilent) {
		fmt.Println()
		return err
	}
	fmt.Fprintln(os.Stderr, "muster:", printable.Line(d.session.Err().Error()))
	return nil
}
