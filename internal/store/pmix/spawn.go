package pmix

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/muster/muster/internal/job"
)

// refusedKeys are the keys of MPI_Info without which the ranks would run on other hosts than meant, or not at all.
// The rest, such as those for binding, are hints.
var refusedKeys = []struct{ pmix, mpi string }{
	{"pmix.hostfile", "hostfile"}, {"pmix.addhost", "add-host"}, {"pmix.addhostfile", "add-hostfile"},
	{"pmix.preloadbin", "ompi_preload_binary"}, {"pmix.preloadfiles", "ompi_preload_files"},
}

// spawn leaves it to the ranks to find their parents, whose port is among the variables that those send.
func (c *client) spawn(d *decoder) answer {
	options := d.infos()
	apps := list(d, func() job.App {
		app, own := d.app()
		options = append(options, own...)
		return app
	})
	return func(ctx context.Context) (encoder, error) {
		for _, key := range refusedKeys {
			if options.find(key.pmix).key != "" {
				return nil, unsupportedError{fmt.Sprintf("the info key %q", key.mpi)}
			}
		}
		layout, err := c.backend.Spawn(ctx, apps)
		return append(success.encode(), c.worldInfo(layout)...), err
	}
}

func (d *decoder) app() (app job.App, options infos) {
	program := d.string()
	args := repeated(d, d.native(), d.string)
	app.Command.Args = append([]string{program}, args[min(1, len(args)):]...)
	app.Command.Env = repeated(d, d.number(4), d.string)
	current := d.string()
	app.Ranks = int(int32(d.native()))
	options = repeated(d, d.native(), func() info { return d.info(0) })

	app.Command.Dir = cmp.Or(options.find("pmix.wdir").text, current)
	if !filepath.IsAbs(app.Command.Dir) && app.Command.Dir != current {
		app.Command.Dir = filepath.Join(current, app.Command.Dir)
	}
	if hosts := options.find("pmix.host").text; hosts != "" {
		app.Hosts = strings.Split(hosts, ",")
	}
	return app, options
}
