package leader

import (
	"errors"
	"fmt"

	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// This file passes items and output from workers back to a driver. The sender waits for the driver's
// acknowledgement of each, so nothing piles up on the way.

// debt is a request that waits for a driver's acknowledgement.
type debt struct {
	creditor *client
	call     uint64
	task     *task // nil for output
}

var errUnwanted = errors.New("the driver no longer listens")

// owe sends a driver a message to acknowledge. The driver may be nil, if it has gone.
func (p *pool) owe(c *client, d debt, message any, body *wire.Blob) error {
	if c == nil || c.gone {
		return errUnwanted
	}
	if most := debtsPerRank * len(p.lanes); len(c.owed) >= most {
		return fmt.Errorf("the driver has yet to acknowledge %d messages", most)
	}
	if c.owed == nil {
		c.owed = map[uint64]debt{}
	}
	c.lastOwe++
	c.owed[c.lastOwe] = d
	c.send(wire.Frame{Message: message, Call: c.lastOwe, Body: body})
	return nil
}

func (c *client) settle(call uint64, reply any) {
	if d, owed := c.owed[call]; owed {
		delete(c.owed, call)
		d.creditor.reply(d.call, reply)
	}
}

func (c *client) forgive(choose func(debt) bool) {
	for call, d := range c.owed {
		if choose(d) {
			c.settle(call, proto.Refuse(errUnwanted))
		}
	}
}

func (p *pool) passItem(c *client, f wire.Frame, item proto.Item) error {
	t := p.current(c.rank)
	if t == nil || t.number != item.Task || t.answered {
		return errUnwanted
	}
	p.l.attempt.watchdog.moved = true
	return p.owe(t.driver, debt{c, f.Call, t}, proto.Item{Task: t.call, Rank: c.rank}, f.Body)
}

// stopWaitingForDrivers keeps one that is suspended from holding up the end of the workers. What it was sent is on
// its way, and the rest goes to the job's own output.
func (p *pool) stopWaitingForDrivers() {
	for _, c := range p.l.clients {
		for call, d := range c.owed {
			if d.task == nil {
				c.settle(call, proto.OK{})
			}
		}
	}
}

// driverLeft forgets a client. Its tasks still run, since a driver may submit and exit; their results go nowhere.
func (p *pool) driverLeft(c *client) {
	c.forgive(func(debt) bool { return true })
	c.takeStaged(0)
	p.checkDrained()
}
