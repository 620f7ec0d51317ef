package launch

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// OwnedName is the argv[0] that makes a copy of this program the agent of the library that started it. Its one
// argument is an Order, as JSON, and its stdin is the socket of its first client, its owner.
const OwnedName = "muster-agent"

// Order is what a library wants of its own agent: a pool of Ranks, or else a Join.
type Order struct {
	Ranks        int
	StartTimeout time.Duration

	Rank, Size int // of a Join; Size 0 asks the launcher that started the program
	Leader     string
}

func (o Order) spec() job.Spec {
	spec := job.NewSpec(job.Join)
	if o.Ranks > 0 {
		spec = job.NewSpec(job.Serve)
	}
	spec.Gang().Ranks, spec.Leader, spec.Nodes = o.Ranks, o.Leader, o.Size
	if o.Size > 0 {
		spec.NodeRank = o.Rank
	}
	if o.StartTimeout > 0 {
		spec.StartTimeout = o.StartTimeout
	}
	return spec
}

// Internal runs the process's part if it is one that muster starts for itself, and then exits. Otherwise it returns.
func Internal() {
	switch os.Args[0] {
	case proc.KeeperName:
		os.Exit(proc.Keep())
	case OwnedName:
		os.Exit(runOwned())
	}
}

func runOwned() int {
	var order Order
	socket, err := wire.Adopt(os.Stdin)
	if err == nil {
		os.Stdin, err = os.Open(os.DevNull) // keeps descriptor 0 taken
	}
	if err == nil {
		err = json.Unmarshal([]byte(os.Args[len(os.Args)-1]), &order)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "muster: agent:", err)
		return job.ExitInternal
	}
	proc.Rename(OwnedName)
	owner := wire.NewConn(socket)
	owner.LimitAsClient(proto.HangUp)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if _, pid, err := proc.Peer(socket); err == nil { // a child that the owner forked may hold its socket open
		go func() {
			if proc.AwaitExit(pid) {
				cancel()
				owner.Abort(io.EOF)
			}
		}()
	}
	options := Standalone(order.spec(), nil)
	v := serve(ctx, options, owner)
	<-owner.Done()
	return v.ExitCode
}

// Join runs, inside a user's program, an agent that has no children. It returns when owner, or the job, has ended.
func Join(ctx context.Context, order Order, owner wire.Link) {
	signals := make(chan job.Signalled)
	defer close(signals)
	serve(ctx, Options{Spec: order.spec(), Stdout: io.Discard, Stderr: os.Stderr, Signals: signals}, owner)
}

// serve runs an agent for an owner, who hears of a failure in place of the terminal.
func serve(ctx context.Context, options Options, owner wire.Link) job.Verdict {
	options.Secret, options.Owner = EnvSecret(), owner
	options.Conclude = func(id string, v job.Verdict, _ *output.Console) {
		if id != "" { // the agent tells its clients itself
			return
		}
		failure := proto.Error{Kind: proto.KindRefused, Message: v.Lines[0]}
		if v.Reason == job.ReasonTimeout {
			failure.Kind, failure.Ranks = proto.KindTimeout, job.RankSet{0}
		}
		owner.Send(wire.Frame{Message: failure})
	}
	defer owner.Close()
	return Run(ctx, options)
}
