package ssh

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// Exec runs a job on the nodes of a live one, with as many ranks on each, and returns its exit status.
func Exec(ctx context.Context, spec job.Spec, live client.Job) (int, error) {
	session, err := live.Open(ctx)
	if err != nil {
		return 0, err
	}
	peers, err := client.Ask[proto.Peers](ctx, session, proto.Locate{})
	session.Close()
	if err != nil {
		return 0, err
	}
	setting, err := forwarded("SLURM_", "MASTER_PORT=")
	if err != nil {
		return 0, err
	}
	// Each node keeps the devices that the live job has there.
	setting.Env = slices.DeleteFunc(setting.Env, func(v string) bool { return strings.HasSuffix(environ.Key(v), "_VISIBLE_DEVICES") })
	spec.Ports = peers.Ports

	l := newLauncher(spec, setting)
	for _, block := range peers.Blocks {
		if block.Count > 0 {
			l.add(block.Host, block.Count, route{func() (*wire.Conn, error) { return startBeside(ctx, live, block.Node) }, wire.Why})
		}
	}
	if len(l.nodes) == 0 {
		return 0, errors.New("the job has not begun: some of its agents are still to join")
	}
	id, v := l.run()
	launch.Announce(spec, id, v, l.console)
	return v.ExitCode, nil
}

// startBeside has a live job start an agent on one of its nodes.
func startBeside(ctx context.Context, live client.Job, node int) (*wire.Conn, error) {
	conn, err := live.Link(ctx)
	if err != nil {
		return nil, err
	}
	for _, request := range []any{proto.Hello{Version: wire.Version, Rank: job.Nobody}, proto.Exec{Node: node}} {
		conn.Send(wire.Frame{Message: request, Call: 1})
		f, err := conn.Receive()
		if failure, failed := f.Message.(proto.Error); failed {
			err = failure
		}
		if err != nil {
			conn.Close()
			return nil, err
		}
	}
	return conn, nil
}
