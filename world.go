package muster

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/collective/world"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/engine"
)

// Init returns the group of all ranks, under muster or directly under srun, mpirun or torchrun. A program that no
// launcher started, or a driver, gets a world of one.
//
// Where the process is in a world already, through Init, [Join] or as a pool's worker, Init shares that one, with its
// named groups. The process leaves it when each caller has closed the group that it got.
func Init(ctx context.Context) (*Group, error) {
	g, err := share(ctx)
	if err != nil {
		return nil, err
	}
	return g.listening(ctx)
}

// Join forms a world with no launcher. Rank 0 hosts the meeting point at addr, which is host:port, and the others
// wait for it, in any order. Ranks on different machines need a shared home folder or the same MUSTER_SECRET.
func Join(ctx context.Context, rank, size int, addr string) (*Group, error) {
	if size < 1 || rank < 0 || rank >= size {
		return nil, fmt.Errorf("muster.Join: there is no rank %d in a world of %d", rank, size)
	}
	addr = strings.TrimPrefix(addr, "tcp://")
	if err := engine.CheckAddress(addr); err != nil && size > 1 {
		return nil, fmt.Errorf("muster.Join: %w", err)
	}
	w, err := world.Host(ctx, launch.Order{Rank: rank, Size: size, Leader: addr})
	if err != nil {
		return nil, fmt.Errorf("muster.Join as rank %d, with rank 0 at %s: %w", rank, addr, publicError(err))
	}
	return newRef(w).listening(ctx)
}

// The worlds that this process is in.
var worlds = struct {
	joining chan struct{} // holds a token while Init finds one
	sync.Mutex
	refs []*worldRef // oldest first
}{joining: make(chan struct{}, 1)}

// worldRef is one caller's share in a world.
type worldRef struct {
	world    *world.World
	released atomic.Bool
}

func newRef(w *world.World) *Group {
	worlds.Lock()
	defer worlds.Unlock()
	return newRefLocked(w)
}

func newRefLocked(w *world.World) *Group {
	h := &worldRef{world: w}
	worlds.refs = append(worlds.refs, h)
	return &Group{group: w.All(), ref: h, owner: true}
}

func (h *worldRef) release() {
	if h.released.Swap(true) {
		return
	}
	worlds.Lock()
	worlds.refs = slices.DeleteFunc(worlds.refs, func(other *worldRef) bool { return other == h })
	shared := slices.ContainsFunc(worlds.refs, func(other *worldRef) bool { return other.world == h.world })
	worlds.Unlock()
	if !shared {
		h.world.Close()
	}
}

// leaveWorlds ends every share in a world, so that the next Init finds a fresh one.
func leaveWorlds() {
	worlds.Lock()
	refs := slices.Clone(worlds.refs)
	worlds.Unlock()
	for _, ref := range refs {
		ref.release()
	}
}

// share is Init without the links, which a worker may never need.
func share(ctx context.Context) (*Group, error) {
	select {
	case worlds.joining <- struct{}{}:
		defer func() { <-worlds.joining }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	worlds.Lock()
	if len(worlds.refs) > 0 {
		defer worlds.Unlock()
		return newRefLocked(worlds.refs[0].world), nil
	}
	worlds.Unlock()

	w, err := world.Find(ctx)
	if err != nil {
		return nil, publicError(err)
	}
	return newRef(w), nil
}

func (g *Group) listening(ctx context.Context) (*Group, error) {
	if err := g.group.World.Listen(ctx); err != nil {
		g.Close()
		return nil, publicError(err)
	}
	return g, nil
}
