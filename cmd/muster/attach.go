package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// attachCommand joins the socket that is its stdin to a live job. It is how Python finds a job, on this machine or
// another, without knowing of state folders or TLS.
func attachCommand() *cobra.Command {
	return &cobra.Command{Use: "attach JOB", Hidden: true, Args: cobra.ExactArgs(1), RunE: func(command *cobra.Command, args []string) error {
		socket, err := wire.Adopt(os.Stdin)
		if err != nil {
			return err
		}
		near := wire.NewConn(socket)
		var far wire.Link
		found, err := client.Find(command.Context(), args[0])
		if err == nil {
			far, err = found.Attach(command.Context())
		}
		if err != nil {
			near.Send(wire.Frame{Message: proto.Refuse(err)})
			near.Close()
			<-near.Done()
			return nil
		}
		go relay(near, far)
		relay(far, near)
		<-near.Done()
		return nil
	}}
}

func relay(from, to wire.Link) {
	defer to.Close()
	err := wire.Serve(from, func(f wire.Frame) {
		to.Send(f)
		f.Body.Release()
	})
	if word, worded := errors.AsType[proto.Error](err); worded {
		to.Send(wire.Frame{Message: word})
	}
}
