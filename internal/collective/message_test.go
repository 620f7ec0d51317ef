package collective

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/collective/reduce"
)

func TestTagsAreReceivedInAnyOrderAndEachInOrder(t *testing.T) {
	const count = 600 // more than shared memory holds, while both ranks are only sending
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 2, n)
		w.must(func(rank int, g *Group) error {
			for i := range count {
				if err := g.Send(w.ctx, fmt.Appendf(nil, "%3000d", i), reduce.Uint8, 1-rank, int64(i%2)); err != nil {
					return err
				}
			}
			got := make([]byte, 3000)
			for _, tag := range []int{1, 0} {
				for i := tag; i < count; i += 2 {
					err := g.Recv(w.ctx, got, reduce.Uint8, 1-rank, int64(tag))
					if err != nil || !bytes.Equal(got, fmt.Appendf(nil, "%3000d", i)) {
						return fmt.Errorf("message %d: %s, %v", i, bytes.TrimSpace(got), err)
					}
				}
			}
			return nil
		})
	})
}

func TestConcurrentMessagesWithOneTagStayWhole(t *testing.T) {
	const size = 900_000
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 2, n)
		w.must(func(rank int, g *Group) error {
			var calls errgroup.Group
			for i := range 4 {
				calls.Go(func() error { return g.Send(w.ctx, bytes.Repeat([]byte{byte(i + 1)}, size), reduce.Uint8, 1-rank, 0) })
				calls.Go(func() error {
					got := make([]byte, size)
					err := g.Recv(w.ctx, got, reduce.Uint8, 1-rank, 0)
					if err == nil && (got[0] == 0 || bytes.Count(got, got[:1]) != size) {
						return errors.New("messages were mixed")
					}
					return err
				})
			}
			return errors.Join(g.Barrier(w.ctx), calls.Wait())
		})
	})
}

func TestAMessageOfAnotherLengthIsAMismatch(t *testing.T) {
	w := newWorld(t, 2, sharedMemory)
	w.must(func(rank int, g *Group) error {
		if rank == 0 {
			return expect(g.Send(w.ctx, make([]byte, 1<<20), reduce.Uint8, 1, 0), Mismatch, []int{0, 1})
		}
		return expect(g.Recv(w.ctx, make([]byte, 3), reduce.Uint8, 0, 0), Mismatch, []int{0, 1}, "3 uint8", "1048576 uint8")
	})
}

func TestAnUnreceivedMessageIsNotBuffered(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, n network) {
		w := newWorld(t, 2, n)
		w.must(func(rank int, g *Group) error {
			var send errgroup.Group
			data := make([]byte, 8<<20)
			if rank == 0 {
				send.Go(func() error { return g.Send(w.ctx, data, reduce.Uint8, 1, 0) })
			}
			for range 200 { // each queues whatever is in its way
				if err := g.Barrier(w.ctx); err != nil {
					return err
				}
			}
			if rank == 0 {
				return send.Wait()
			}
			l, queued := g.links[0], 0
			l.reading.Lock()
			for p := l.unexpectedHead; p != nil; p = p.next {
				queued++
			}
			l.reading.Unlock()
			if queued > window {
				t.Errorf("%d frames were queued", queued)
			}
			return g.Recv(w.ctx, data, reduce.Uint8, 0, 0)
		})
	})
}
