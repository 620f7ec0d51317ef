package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/lastwords"
	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// sidecarCommand runs a server for as long as the socket that is its stdin stays open. It is how Python starts one
// where no launcher has. The socket's one request is answered when the server listens at ADDRESS, or has ended.
func sidecarCommand() *cobra.Command {
	return &cobra.Command{Use: "sidecar NAME ADDRESS COMMAND...", Hidden: true, Args: cobra.MinimumNArgs(3), RunE: func(_ *cobra.Command, args []string) error {
		socket, err := wire.Adopt(os.Stdin)
		if err != nil {
			return err
		}
		owner := wire.NewConn(socket)
		request, err := owner.Receive()
		if err != nil {
			return nil
		}
		ended := make(chan error, 1)
		go func() { ended <- runSidecar(args[0], args[2:]) }()
		go func() {
			owner.Receive()
			os.Exit(0) // the keeper then kills the server
		}()
		for !listens(args[1]) {
			select {
			case err := <-ended:
				if err == nil {
					err = fmt.Errorf("%s left before it had begun", args[0])
				}
				owner.Send(wire.Frame{Message: proto.Refuse(err), Call: request.Call})
				owner.Flush()
				return nil
			case <-time.After(100 * time.Millisecond):
			}
		}
		owner.Send(wire.Frame{Message: proto.OK{}, Call: request.Call})
		owner.Flush()
		return failed(<-ended)
	}}
}

func listens(address string) bool {
	conn, err := net.DialTimeout("tcp", address, time.Second)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

// runSidecar runs a command to its end. The error has its last words.
func runSidecar(name string, args []string) (failure error) {
	keeper, err := proc.NewKeeper()
	if err != nil {
		return err
	}
	stdin, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	printed, out, err := os.Pipe()
	if err != nil {
		return err
	}
	keeper.Spawn(proc.Process{Command: job.Command{Args: args, Env: os.Environ()}}, stdin, out, out)
	var tail output.Tail
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		io.Copy(&tail, printed)
	}()
	keeper.Follow(func(report any) {
		switch r := report.(type) {
		case proc.Started:
			if r.Failure != nil {
				failure = fmt.Errorf("%s: %s", name, r.Failure.Message)
				keeper.Finish()
			}
		case proc.Ended:
			if r.Signal != 0 {
				failure = fmt.Errorf("%s was killed by %s", name, job.SignalName(r.Signal))
			} else if r.Code != 0 {
				failure = fmt.Errorf("%s exited with status %d", name, r.Code)
			}
			keeper.Finish()
		}
	})
	<-copied
	if failure == nil {
		return nil
	}
	text, _ := tail.Read()
	return fmt.Errorf("%w\n%s", failure, strings.Join(lastwords.Of(text), "\n"))
}
