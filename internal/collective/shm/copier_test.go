package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"
)

func TestEachWayCopiesThePayloadAndNoMore(t *testing.T) {
	ring, err := unix.Mmap(-1, 0, 2*worthChoosing, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(ring) }()
	source, zeros := make([]byte, len(ring)), make([]byte, len(ring))
	_, _ = rand.NewChaCha8([32]byte{}).Read(source)
	for _, votes := range []int{0, maxVotes} {
		var c copier
		for i := range 3 * trialEvery {
			payload := source[i%7:][:worthChoosing-1+i]
			clear(ring)
			c.votes = votes
			c.copy(ring[line:][:len(payload)], payload)
			if !bytes.Equal(ring, bytes.Join([][]byte{zeros[:line], payload, zeros[line+len(payload):]}, nil)) {
				t.Fatalf("with %d votes, %d bytes were copied wrongly", votes, len(payload))
			}
		}
	}
}

func TestTheCopierFollowsItsTrialsButNotOneOutlier(t *testing.T) {
	const near, far = 1.0, 0.25 // the time around the cache, where through it takes 1
	c := copier{cached: 1}
	for i, step := range []struct {
		trial    float64
		bypasses bool
	}{{far, false}, {near, false}, {far, false}, {far, true}, {far, true}, {far, true}, {near, true}, {near, false}} {
		c.vote(step.trial)
		if c.bypasses() != step.bypasses {
			t.Fatalf("after trial %d, bypasses is %v", i, c.bypasses())
		}
	}
}
