package leader

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/store"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// maxNameBytes bounds the names that are published or waited for, with their values and store.WaitOverhead for each.
const maxNameBytes = 64 << 20

var errNoName = proto.Error{Kind: proto.KindAbsent, Message: "the name is not published"}

// names is MPI's name service, through which Open MPI also connects two worlds.
type names struct {
	published map[string]publication
	waiting   map[string][]nameWait // oldest first
	bytes     int
}

type publication struct {
	value []byte
	owner *gang
	once  bool
}

// nameWait is a request that waits for a name to come or to go. try carries it out, if that is possible now.
type nameWait struct {
	*wait
	try func() bool
}

func nameCost(name string, value []byte) int { return store.WaitOverhead + len(name) + len(value) }

func (n *names) publish(c *client, f wire.Frame, request proto.Publish) error {
	name := string(request.Name)
	if err := store.CheckSize(name, f.Body.Len()); err != nil {
		return err
	}
	value, err := f.Body.Read()
	if err != nil {
		return err
	}
	if old, taken := n.published[name]; taken && (!old.once || !request.Once) {
		return errors.New("the name is published already")
	}
	value = slices.Clone(value)
	return n.await(c, f.Call, name, nameCost(name, value), func(w *wait) bool {
		if _, taken := n.published[name]; taken {
			return false
		}
		n.published[name] = publication{value, c.gang, request.Once}
		n.bytes += nameCost(name, value)
		w.answer(proto.OK{}, nil)
		return true
	})
}

func (n *names) lookup(c *client, call uint64, request proto.Lookup) error {
	name := string(request.Name)
	cost := 0 // a name that is there can be read even when there is no room for more
	if _, found := n.published[name]; !found && !request.Wait {
		return errNoName
	} else if !found {
		cost = nameCost(name, nil)
	}
	return n.await(c, call, name, cost, func(w *wait) bool {
		p, found := n.published[name]
		if p.once {
			n.remove(name)
		}
		if found {
			w.answer(proto.OK{}, wire.Bytes(p.value))
		}
		return found
	})
}

func (n *names) unpublish(c *client, call uint64, request proto.Unpublish) error {
	name := string(request.Name)
	if n.published[name].owner != c.gang {
		return errNoName
	}
	n.remove(name)
	c.reply(call, proto.OK{})
	n.retry(name)
	return nil
}

func (n *names) remove(name string) {
	n.bytes -= nameCost(name, n.published[name].value)
	delete(n.published, name)
}

func (n *names) removeAllOf(owner *gang) {
	for name, p := range n.published {
		if p.owner == owner {
			n.remove(name)
			n.retry(name)
		}
	}
}

// await puts a request behind the others for its name, and carries out those that are possible.
func (n *names) await(c *client, call uint64, name string, cost int, try func(*wait) bool) error {
	if n.bytes+cost > maxNameBytes {
		return fmt.Errorf("the job's published names would take more than %d bytes", maxNameBytes)
	}
	if n.published == nil {
		n.published, n.waiting = map[string]publication{}, map[string][]nameWait{}
	}
	w := c.await(call, time.Now())
	n.bytes += cost
	n.waiting[name] = append(n.waiting[name], nameWait{w, func() bool { return try(w) }})
	w.ended = func() {
		n.bytes -= cost
		n.waiting[name] = slices.DeleteFunc(n.waiting[name], func(other nameWait) bool { return other.wait == w })
		if len(n.waiting[name]) == 0 {
			delete(n.waiting, name)
		}
	}
	w.withdraw = func() proto.Error {
		return proto.Error{Kind: proto.KindTimeout, Message: "nobody came to the other side of the port"}
	}
	n.retry(name)
	return nil
}

// retry starts over after each request that it carries out, which may have made an older one possible.
func (n *names) retry(name string) {
	for again := true; again; {
		again = slices.ContainsFunc(n.waiting[name], func(w nameWait) bool { return w.try() })
	}
}
