package pmix

import (
	"context"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/job"
)

// describe asks the backend only once for all the agent's ranks.
func (c *client) describe(ctx context.Context, number int) (job.MPIWorld, error) {
	w := c.world
	w.describing.Lock()
	defer w.describing.Unlock()
	if layout, known := w.layouts[number]; known {
		return layout, nil
	}
	layout, err := c.backend.Describe(ctx, number)
	if err != nil {
		return layout, err
	}
	if w.layouts == nil {
		w.layouts = map[int]job.MPIWorld{}
	}
	w.layouts[number] = layout
	return layout, nil
}

func (c *client) describeNamespace(ctx context.Context, namespace string) (job.MPIWorld, error) {
	number, ours := c.world.numberOf(namespace)
	if !ours {
		return job.MPIWorld{}, unsupportedError{"reaching the processes of another job"}
	}
	return c.describe(ctx, number)
}

func (c *client) init(*decoder) answer {
	return func(context.Context) (encoder, error) {
		e := c.worldInfo(c.layout).pairString("pmix.tmpdir", c.world.Folder).pairString("pmix.nsdir", c.world.Folder)
		e = e.pairTrue("pmix.tdir.rmclean") // we remove the folder
		if c.world.Oversubscribed {
			e = e.pairTrue("pmix.ndosub")
		}
		return e, nil
	}
}

// worldInfo is a world's namespace and description, as seen from the client's host. It covers only the ranks on that
// host, so that it does not grow with the job. The others' hosts come with their data.
func (c *client) worldInfo(layout job.MPIWorld) encoder {
	e := c.appendWorldPairs(encoder{}.field().string(Namespace(c.world.Job, layout.Number)), layout)
	for local, rank := range layout.RanksOn(c.block.HostNumber) {
		pairs := appendRankPairs(encoder{}.field().uint32(rank), layout, rank)
		e = e.pair("pmix.pblob", typeBytes).bytes(pairs.pairUint16("pmix.lrank", local).pairUint16("pmix.nrank", local))
	}
	return e
}

func (c *client) appendWorldPairs(e encoder, layout job.MPIWorld) encoder {
	hosts := map[int]bool{}
	for _, block := range layout.Blocks {
		hosts[block.HostNumber] = true
	}
	size := layout.Size()
	e = e.pairUint32("pmix.job.size", size).pairUint32("pmix.univ.size", size).pairUint32("pmix.max.size", size)
	e = e.pairUint32("pmix.num.nodes", len(hosts))
	var peers []string
	for _, rank := range layout.RanksOn(c.block.HostNumber) {
		peers = append(peers, strconv.Itoa(rank))
	}
	if peers == nil {
		return e
	}
	return e.pairUint32("pmix.local.size", len(peers)).pairString("pmix.lpeers", strings.Join(peers, ","))
}

func appendRankPairs(e encoder, layout job.MPIWorld, rank int) encoder {
	block, _ := layout.BlockOf(rank)
	return e.pairUint32("pmix.appnum", job.AppOf(layout.Apps, rank)).pairString("pmix.hname", block.Host).pairUint32("pmix.nodeid", block.HostNumber)
}
