package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// storeCommand makes a command that uses the store of the enclosing job.
func storeCommand(command *cobra.Command, waits bool, act func(context.Context, client.Store, []string) error) *cobra.Command {
	var timeout time.Duration
	if waits {
		command.Flags().Var(duration(&timeout, time.Millisecond), "timeout", "give up after this long, with status 124")
	} else {
		command.Flags().SetInterspersed(false) // a value may begin with a dash
	}
	command.RunE = func(_ *cobra.Command, args []string) error {
		ctx := command.Context()
		session, _, err := client.Enclosing(ctx)
		if errors.Is(err, client.ErrNoJob) {
			return err
		} else if err != nil {
			return failed(err)
		}
		defer session.Close()
		session.HideStacks()
		if timeout > 0 {
			var cancel func()
			ctx, cancel = context.WithTimeoutCause(ctx, timeout, proto.Error{Kind: proto.KindTimeout, Message: "gave up after " + timeout.String()})
			defer cancel()
		}
		role, _ := command.Flags().GetString("role") // which a barrier does not have
		return failed(act(ctx, client.Store{Session: session, Owner: proto.Owner(role)}, args))
	}
	return command
}

func barrierCommand() *cobra.Command {
	return storeCommand(&cobra.Command{Use: "barrier", Short: "Wait until every rank has come here", Args: cobra.NoArgs}, true,
		func(ctx context.Context, s client.Store, _ []string) error { return s.Barrier(ctx) })
}

func kvCommand() *cobra.Command {
	kv := &cobra.Command{
		Use: "kv", Short: "Use the job's key-value store", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return errors.New("kv needs one of get, set, add and wait") },
	}
	kv.PersistentFlags().String("role", "", "use the store of the role with this `NAME` (default the caller's own)")
	kv.AddCommand(
		storeCommand(&cobra.Command{Use: "get KEY", Short: "Wait for a key, and print its value", Args: cobra.ExactArgs(1)}, true, kvGet),
		storeCommand(&cobra.Command{Use: "set KEY [VALUE]", Short: "Set a key, to stdin if no value is given", Args: cobra.RangeArgs(1, 2)}, false, kvSet),
		storeCommand(&cobra.Command{Use: "add KEY [N]", Short: "Add N, or 1, to a counter, and print the sum", Args: cobra.MatchAll(cobra.RangeArgs(1, 2), checkDelta)}, false, kvAdd),
		storeCommand(&cobra.Command{Use: "wait KEY...", Short: "Wait until all the keys are set", Args: cobra.MinimumNArgs(1)}, true,
			func(ctx context.Context, s client.Store, keys []string) error { return s.Wait(ctx, keys...) }),
	)
	return kv
}

// kvGet ends the value with a newline unless it has one, so that it is a line of its own among the ranks' output.
func kvGet(ctx context.Context, s client.Store, args []string) error {
	value, err := s.Get(ctx, args[0])
	if err != nil {
		return err
	}
	if len(value) == 0 || value[len(value)-1] != '\n' {
		value = append(value, '\n')
	}
	_, err = os.Stdout.Write(value)
	return err
}

func kvSet(ctx context.Context, s client.Store, args []string) error {
	if len(args) == 2 {
		return s.Set(ctx, args[0], []byte(args[1]))
	}
	value, err := io.ReadAll(io.LimitReader(os.Stdin, store.MaxValueSize+1))
	if err != nil {
		return err
	}
	if len(value) > store.MaxValueSize {
		return fmt.Errorf("a value takes at most %d bytes", store.MaxValueSize)
	}
	return s.Set(ctx, args[0], value)
}

func delta(args []string) (int64, error) {
	if len(args) < 2 {
		return 1, nil
	}
	n, err := strconv.ParseInt(args[1], 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%q is not a whole number", args[1])
	}
	return n, nil
}

func checkDelta(_ *cobra.Command, args []string) error {
	_, err := delta(args)
	return err
}

func kvAdd(ctx context.Context, s client.Store, args []string) error {
	n, _ := delta(args)
	sum, err := s.Add(ctx, args[0], n)
	if err == nil {
		_, err = fmt.Println(sum)
	}
	return err
}
