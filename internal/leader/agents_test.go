package leader

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"testing"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

func TestAnAgentOfAnotherVersionIsNamedOnBothSides(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	spec, secret := job.NewSpec(job.Run), []byte("secret")
	spec.Nodes = 2
	leader, own := Start(Config{Spec: spec, Host: "a", Log: slog.New(slog.DiscardHandler), Listener: listener, Secret: func(wire.Role) ([]byte, error) { return secret, nil }})
	defer leader.Wait()
	defer own.Close()
	own.Send(wire.Frame{Message: proto.Join{Version: wire.Version, Mode: job.Run, Nodes: 2}})

	other, err := wire.Dial(context.Background(), []string{listener.Addr().String()}, secret, wire.AsAgent)
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	other.Send(wire.Frame{Message: proto.Join{Version: 0, Mode: job.Run, Nodes: 2, Node: job.Node{Index: 1, Host: "b"}}})

	want := fmt.Sprint("node 1 (b) has muster's protocol version 0, but node 0 (a) has ", wire.Version)
	if f, err := other.Receive(); f.Message != (proto.Refused{Why: want}) {
		t.Errorf("the agent got %+v, %v", f.Message, err)
	}
	own.Receive() // the welcome
	f, err := own.Receive()
	if end, _ := f.Message.(job.End); end.Verdict.ExitCode != job.ExitUsage || end.Verdict.Lines[0] != want {
		t.Errorf("the job ended with %+v, %v", f.Message, err)
	}
}
