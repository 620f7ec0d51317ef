package world

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// A bridge is a world of its own, whose ranks are of several roles. It has its own session and links, so that it can
// fail, and be made again, while each member's role goes on.
type bridge struct {
	home    *World
	parts   []proto.Part
	formed  chan struct{}
	used    atomic.Bool // since the pool's task began
	retired atomic.Bool // its name is to give a new one
}

// Home is the world of this rank's role.
func (w *World) Home() *World {
	if w.bridge != nil {
		return w.bridge.home
	}
	return w
}

// Bridge returns the group of these ranks, or nil if this rank is not among them. It waits for none of them. The same
// name gives the same group until that has failed, and then a new one.
func (w *World) Bridge(ctx context.Context, name string, parts []proto.Part) (*Group, error) {
	w = w.Home()
	w.bridging.Lock()
	defer w.bridging.Unlock()
	switch old := w.ownGroup(name); {
	case name == "":
		return nil, errors.New("a bridge needs a name")
	case old == nil:
	case old.World.bridge == nil || !reflect.DeepEqual(old.World.bridge.parts, parts):
		return nil, fmt.Errorf("the name %q belongs to another group: close that one before naming this bridge so", name)
	case old.World.intact():
		return old, nil
	default:
		old.Forget()
	}

	link, err := client.DialLink(ctx, w.socket)
	if err != nil {
		return nil, err
	}
	session, _, err := client.Greet(ctx, link, client.NoRank)
	if err != nil {
		return nil, err
	}
	session.HideStacks()
	b := &World{getenv: w.getenv, bridge: &bridge{home: w, parts: parts, formed: make(chan struct{})}}
	b.follow(session) // first, since Formed may come right behind the reply
	seat, err := client.Ask[proto.Bridged](ctx, session, proto.Bridge{Name: name, Self: w.self, Parts: parts})
	if err != nil || seat.Rank == job.Nobody {
		b.Close()
		return nil, err
	}
	b.takePlace(name, seat.Rank, seat.Size)

	w.mu.Lock()
	closed := w.closed
	if !closed {
		w.named[name], w.bridges = b.all, append(w.bridges, b)
	}
	w.mu.Unlock()
	if closed {
		b.Close()
		return nil, client.ErrClosed
	}
	return b.all, nil
}

// intact stays true when a member has merely gone, since what that has sent is still to be read.
func (w *World) intact() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.dissolved == nil && !w.closed && !w.bridge.retired.Load() && w.Session.Err() == nil
}

// retire has every member make the bridge again when next asked for it, also one that is in no call now.
func (w *World) retire() {
	if !w.bridge.retired.Swap(true) {
		ctx, cancel := context.WithTimeout(context.Background(), client.CancelTime)
		defer cancel()
		_, _ = client.Ask[proto.OK](ctx, w.Session, proto.Retire{}) // or else their next call tells them
	}
}

// FailTask ends the bridges that a pool's task has used. It may have stopped halfway through its calls, and the other
// members would take the next task's for the rest.
func (w *World) FailTask() {
	for _, b := range w.openBridges() {
		if b.bridge.used.Load() && !w.taskState().over {
			b.retire()
			b.Close()
		}
	}
}

func (w *World) openBridges() []*World {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.bridges
}

// awaitMembers returns once all have made the bridge. ctx need not have a Done channel.
func (w *World) awaitMembers(ctx context.Context) error {
	const poll = 20 * time.Millisecond
	for polls := 0; ; polls++ {
		w.mu.Lock()
		dissolved := w.dissolved
		w.mu.Unlock()
		switch {
		case dissolved != nil:
			return w.aboutBridge(*dissolved)
		case polls == int(time.Second/poll):
			w.waiting(fmt.Sprintf("the making of bridge %q", w.all.Name), nil)
			defer w.waiting("", nil)
		}
		select {
		case <-w.bridge.formed:
			return nil
		case <-w.Session.Done():
			return w.Session.Err()
		case <-time.After(poll):
		}
		if ctx.Err() != nil {
			asking, cancel := context.WithTimeout(context.Background(), client.CancelTime)
			defer cancel()
			_, err := client.Ask[proto.Peers](asking, w.Session, proto.Locate{})
			if absent, told := errors.AsType[proto.Error](err); told {
				return fmt.Errorf("%w (%w)", w.aboutBridge(absent), ctx.Err())
			}
			return ctx.Err()
		}
	}
}

func (w *World) aboutBridge(e proto.Error) proto.Error {
	e.Message = fmt.Sprintf("bridge %q: %s", w.all.Name, e.Message)
	return e
}

// closeBridges closes the chosen ones, and frees their names.
func (w *World) closeBridges(choose func(*World) bool) {
	var closing []*World
	w.mu.Lock()
	w.bridges = slices.DeleteFunc(slices.Clone(w.bridges), func(b *World) bool {
		if choose(b) {
			closing = append(closing, b)
			delete(w.named, b.all.Name)
		}
		return choose(b)
	})
	w.mu.Unlock()
	for _, b := range closing {
		b.Close()
	}
}

func every(*World) bool { return true }

// abandonRequests ends those that a task has left behind, on its bridges too.
func (w *World) abandonRequests() {
	w.requests.abandon()
	for _, b := range w.openBridges() {
		b.requests.abandon()
	}
}
