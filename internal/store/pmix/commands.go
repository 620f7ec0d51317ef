package pmix

import (
	"context"
	"path/filepath"
	"strings"
	"time"

	"github.com/muster/muster/internal/lazy"
)

// A command is a kind of request. Its parse only reads: nothing is done unless the whole request was well formed.
type command struct {
	name    string
	parse   func(*client, *decoder) answer
	waits   bool   // for other ranks, so later requests must not wait for it
	failure status // for errors that have none of their own
}

var commands = map[uint64]command{
	0:  {name: "init", parse: (*client).init},
	1:  {name: "abort", parse: (*client).abort},
	2:  {name: "commit", parse: (*client).commit},
	3:  {name: "fence", parse: (*client).fence, waits: true},
	4:  {name: "get", parse: (*client).get, waits: true, failure: notFound},
	5:  {name: "finalize", parse: (*client).finalize},
	6:  {name: "publish", parse: (*client).publish, waits: true, failure: duplicate},
	7:  {name: "lookup", parse: (*client).lookup, waits: true},
	8:  {name: "unpublish", parse: (*client).unpublish},
	9:  {name: "spawn", parse: (*client).spawn, waits: true, failure: failedToLaunch},
	10: {name: "connect", parse: (*client).connect, waits: true},
	11: {name: "disconnect", parse: (*client).disconnect, waits: true},
	12: {name: "notify", parse: replies(success.encode())},
	13: {name: "register events", parse: replies(success.encode())}, // there are none: a failure ends every rank
	14: {name: "deregister events", parse: replies(nil)},
	15: {name: "query", parse: replies(notFound.encode())}, // Open MPI asks for named sets of processes
	16: {name: "log", parse: (*client).log},
	18: {name: "job control", parse: (*client).control},
	24: {name: "group construct", parse: (*client).constructGroup, waits: true},
	28: {name: "group destruct", parse: (*client).destructGroup, waits: true},
}

func replies(reply encoder) func(*client, *decoder) answer {
	return func(*client, *decoder) answer {
		return func(context.Context) (encoder, error) { return reply, nil }
	}
}

func fails(err error) answer { return func(context.Context) (encoder, error) { return nil, err } }

// acts makes the answer to a request whose reply is only a status.
func acts(act func(context.Context) error) answer {
	return func(ctx context.Context) (encoder, error) { return success.encode(), act(ctx) }
}

// within applies the timeout of a request, if it has one.
func (respond answer) within(options infos) answer {
	seconds := int32(options.find("pmix.timeout").number)
	if seconds <= 0 {
		return respond
	}
	return func(ctx context.Context) (encoder, error) {
		ctx, cancel := context.WithTimeout(ctx, time.Duration(seconds)*time.Second)
		defer cancel()
		return respond(ctx)
	}
}

func (*client) unsupported(*decoder) answer { return fails(unsupportedError{"this request"}) }

func (c *client) abort(d *decoder) answer {
	code := int32(d.field().number(4))
	message := d.field().string()
	return acts(func(context.Context) error {
		if message != "" && message != "N/A" {
			c.backend.Print(message)
		}
		c.backend.Abort(int(code))
		return nil
	})
}

func (c *client) finalize(*decoder) answer {
	return acts(func(context.Context) error {
		c.backend.Finalize()
		c.leave()
		return nil
	})
}

// log shows the messages that Open MPI leaves to its launcher to print.
func (c *client) log(d *decoder) answer {
	d.field().number(8) // the time
	entries := d.infos()
	return acts(func(context.Context) error {
		for _, entry := range entries {
			if entry.text != "" {
				c.backend.Print(entry.text)
			}
		}
		return nil
	})
}

// segmentName has the host and Open MPI's number for the world, which the shared memory of windows is named after too.
var segmentName = lazy.Regexp(`^(?:sm|vader)_segment\.(.+)\.[0-9]+\.([0-9a-f]+)\.[0-9]+$`)

var globQuoter = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)

// control takes note of the files that a rank wants removed after it. Its folders are all within World.Folder.
func (c *client) control(d *decoder) answer {
	d.procs()
	orders := d.infos()
	return acts(func(context.Context) error {
		files := orders.find("pmix.reg.cleanup")
		if files.key == "" && orders.find("pmix.reg.cleanupdir").key == "" {
			return unsupportedError{"anything but the removal of files"}
		}
		for path := range strings.SplitSeq(files.text, ",") {
			if filepath.IsAbs(path) {
				c.backend.RemoveAtEnd(globQuoter.Replace(path))
			}
			if name := segmentName().FindStringSubmatch(filepath.Base(path)); name != nil {
				// Another rank may be killed between making its segment and telling of it.
				c.backend.RemoveAtEnd(globQuoter.Replace(strings.TrimSuffix(path, filepath.Ext(path))) + ".*")
				c.backend.RemoveAtEnd("/dev/shm/osc_*." + globQuoter.Replace(name[1]) + "." + name[2] + ".*")
			}
		}
		return nil
	})
}
