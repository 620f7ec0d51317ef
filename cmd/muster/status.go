package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/host/proc"
	"github.com/muster/muster/internal/observe/history"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

const (
	watchInterval = time.Second
	inspectTime   = 30 * time.Second
)

func inspect(ctx context.Context, session *client.Session, depth proto.Depth) (status.Status, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, inspectTime, fmt.Errorf("the job's leader has not answered in %s", inspectTime))
	defer cancel()
	return client.Ask[status.Status](ctx, session, proto.Inspect{Depth: depth})
}

func statusCommand() *cobra.Command {
	command := &cobra.Command{Use: "status [JOB]", Short: "Show what each rank is doing, and who holds the job up; or how a job ended"}
	watch := command.Flags().Bool("watch", false, "refresh every second, until the job ends")
	asJSON := command.Flags().Bool("json", false, "print JSON, on one line")
	all := command.Flags().Bool("all", false, "give each rank a row, however many there are")
	return liveCommand(command, func(ctx context.Context, session *client.Session) error {
		for shown := false; ; shown = true {
			s, err := inspect(ctx, session, proto.Spinning)
			if err != nil && shown && session.Err() != nil {
				fmt.Fprintln(os.Stderr, "muster:", printable.Line(session.Err().Error()))
				return nil
			} else if err != nil {
				return err
			}
			var page bytes.Buffer // written at once, so that a refresh does not flicker
			switch {
			case *asJSON:
				json.NewEncoder(&page).Encode(s)
			case *watch && proc.IsTerminal(os.Stdout):
				page.WriteString("\x1b[H\x1b[2J")
				fallthrough
			default:
				s.WriteTable(&page, *all)
			}
			if _, err := page.WriteTo(os.Stdout); err != nil || !*watch {
				return err
			}
			time.Sleep(watchInterval)
		}
	}, func(r history.Record) error {
		if *asJSON {
			return json.NewEncoder(os.Stdout).Encode(r)
		}
		_, err := fmt.Print(r.Text())
		return err
	})
}

func stacksCommand() *cobra.Command {
	command := &cobra.Command{Use: "stacks [JOB]", Short: "Show the stacks of all ranks, the odd one first"}
	return liveCommand(command, func(ctx context.Context, session *client.Session) error {
		s, err := inspect(ctx, session, proto.Stacks)
		if err == nil {
			_, err = fmt.Println(strings.Join(append([]string{printable.Line(s.Diagnosis)}, s.Stacks()...), "\n"))
		}
		return err
	}, func(r history.Record) error {
		stacks := r.StacksText()
		if stacks == "" {
			return fmt.Errorf("job %s has ended, and stacks are kept only of a hang; `muster status %[1]s` shows its verdict", r.Job)
		}
		_, err := fmt.Print(stacks)
		return err
	})
}
