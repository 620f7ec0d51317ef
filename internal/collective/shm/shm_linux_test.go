package shm

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/frame"
)

const maxPayload = 4 * page

// connect returns both ends of a connection.
func connect(t *testing.T) (ends [2]*Conn) {
	memory, err := Create(maxPayload)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(memory)
	for i := range ends {
		if ends[i], err = New(memory, -1, i == 0, maxPayload); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(ends[i].Close)
	}
	return ends
}

func TestFramesArriveWholeAndAnEmptiedQueueTakesAny(t *testing.T) {
	r, ends := rand.New(rand.NewPCG(1, 1)), connect(t)
	source := make([]byte, 2*maxPayload)
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	var unread [2][][]byte // by writer
	for range 2000 {
		side, largest := r.IntN(2), []int{inlineSize + 1, page + 1, maxPayload}[r.IntN(3)]
		for range r.IntN([]int{3, 2 * numSlots}[r.IntN(2)]) {
			payload := source[r.IntN(maxPayload):][:largest-r.IntN(2)*r.IntN(largest+1)]
			if !ends[side].Write(&frame.Header{Signature: frame.Signature{Bytes: int64(len(payload))}}, payload) {
				if len(unread[side]) == 0 {
					t.Fatalf("an empty queue refused %d bytes", len(payload))
				}
				break
			}
			unread[side] = append(unread[side], payload)
		}
		side = r.IntN(2)
		for range len(unread[side]) / (1 + r.IntN(2)) {
			h, got, err := ends[1-side].Peek()
			if want := unread[side][0]; h == nil || h.Bytes != int64(len(want)) || !bytes.Equal(got, want) {
				t.Fatalf("a frame of %d bytes came as %v with %d, %v", len(want), h, len(got), err)
			}
			ends[1-side].Release()
			unread[side] = unread[side][1:]
		}
	}
}

func TestSidesThatSendInStepComeToUseOnlyTheSwapBuffers(t *testing.T) {
	ends, payload := connect(t), make([]byte, maxPayload)
	send := func(from ...int) (places []place) {
		for _, i := range from {
			ends[i].Write(new(frame.Header), payload)
		}
		for _, i := range from {
			_, _, _ = ends[1-i].Peek()
			places = append(places, ends[1-i].peekedIn)
			ends[1-i].Release()
		}
		return places
	}
	send(0) // which leaves both with one side
	send(0, 1)
	for range 3 {
		if places := send(0, 1); slices.Min(places) < inSwap {
			t.Fatalf("the payloads lay in places %v", places)
		}
	}
}

// FuzzPeek has a peer publish frames of any length and place, as a stray write to its memory could.
func FuzzPeek(f *testing.F) {
	f.Add(uint32(0), uint32(inlineSize+1))
	f.Add(uint32(inRing*placeUnit+maxPayload), uint32(inRing*placeUnit+maxPayload+1))
	f.Add(uint32(inSwap*placeUnit+maxPayload-1), ^uint32(0))
	f.Fuzz(func(t *testing.T, even, odd uint32) {
		c := connect(t)[0]
		for i := range uint32(20) {
			length := []uint32{even, odd}[i%2]
			c.in.slots[i].length = length
			c.in.slots[i].sequence.Store(i + 1)
			_, payload, err := c.Peek()
			n := int(length % placeUnit)
			corrupt := n > maxPayload || place(length/placeUnit) == inSlot && n > inlineSize
			if corrupt && err == frame.ErrCorrupt {
				return
			}
			if corrupt || err != nil || len(payload) != n {
				t.Fatalf("a frame of length %#x gave %d bytes, %v", length, len(payload), err)
			}
			c.Release()
		}
	})
}
