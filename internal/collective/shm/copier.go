package shm

import (
	"time"

	"github.com/muster/muster/internal/collective/cache"
)

// A copier puts payloads into the ring, through the cache or around it. If the reader shares a cache with this CPU,
// going through is twice as fast. If it is on another die or socket, some CPUs first take each line back from it,
// and going around is twice as fast. Ranks and virtual CPUs move, so now and then the copier times a frame each way.
type copier struct {
	frames uint
	cached float64 // the latest trial's nanoseconds per byte
	votes  int     // for going around, from 0 to maxVotes, so that one disturbed trial changes nothing
}

const (
	worthChoosing = 16 << 10 // bytes
	trialEvery    = 128      // frames
	maxVotes      = 3
	// Going around must be this much quicker for the writer, since it sends the reader to main memory.
	margin = 1.4
)

func (c *copier) copy(room, payload []byte) {
	if len(payload) < worthChoosing || !cache.CanBypass() {
		cache.Copy(room, payload)
		return
	}
	c.frames++
	switch c.frames % trialEvery {
	case trialEvery - 2:
		c.cached = timed(room, payload, false)
	case trialEvery - 1:
		c.vote(timed(room, payload, true))
	default:
		transfer(room, payload, c.bypasses())
	}
}

func (c *copier) vote(bypassed float64) {
	if c.cached > margin*bypassed {
		c.votes = min(c.votes+1, maxVotes)
	} else {
		c.votes = max(c.votes-1, 0)
	}
}

func (c *copier) bypasses() bool { return c.votes > maxVotes/2 }

func timed(room, payload []byte, bypass bool) float64 {
	start := time.Now()
	transfer(room, payload, bypass)
	return float64(time.Since(start)) / float64(len(payload))
}

func transfer(room, payload []byte, bypass bool) {
	if bypass {
		cache.CopyAround(room, payload)
	} else {
		cache.Copy(room, payload)
	}
}
