package proxy

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

const ranks = 4 // each is the client of its own number plus one

// bench is a proxy whose ranks have said Hello, and what it has sent since the last look.
type bench struct {
	*Proxy
	t                  *testing.T
	mu                 sync.Mutex // as the proxy also sends from a timer
	toLeader, toClient []string
}

func withProxy(t *testing.T, play func(*bench)) {
	synctest.Test(t, func(t *testing.T) {
		b := &bench{t: t}
		into := func(sent *[]string) func(wire.Frame) {
			return func(f wire.Frame) {
				b.mu.Lock()
				defer b.mu.Unlock()
				*sent = append(*sent, describe(f))
			}
		}
		b.Proxy = New(into(&b.toLeader), into(&b.toClient))
		b.SetView(job.LocalView{Role: job.GangName, Size: 2 * ranks, Share: job.Share{Count: ranks}, Incarnations: make([]int, ranks)}, false)
		for rank := range ranks {
			b.ask(rank, 1, proto.Hello{Version: wire.Version, Rank: rank})
		}
		b.expect("", "Place>1 Place>2 Place>3 Place>4")
		b.Flush()
		b.expect("[Hello>1 Hello>2 Hello>3 Hello>4]", "")
		play(b)
	})
}

func describe(f wire.Frame) string {
	if batch, isBatch := f.Message.(proto.Batch); isBatch {
		var parts []string
		for _, request := range batch.Requests {
			parts = append(parts, describe(request.Frame()))
		}
		return fmt.Sprint(parts)
	}
	body, _ := f.Body.Read()
	return fmt.Sprintf("%s%s>%d", strings.TrimPrefix(fmt.Sprintf("%T", f.Message), "proto."), body, f.Client)
}

func (b *bench) ask(rank int, call uint64, message any) {
	b.FromClient(wire.Frame{Message: message, Call: call, Client: uint32(rank + 1)})
}

func (b *bench) askAll(call uint64, message any) {
	for rank := range ranks {
		b.ask(rank, call, message)
	}
}

func (b *bench) answer(rank int, call uint64, message any, body string) {
	b.FromLeader(wire.Frame{Message: message, Call: call, Client: uint32(rank + 1), Body: wire.Bytes([]byte(body))})
}

func (b *bench) ack(call uint64, ranks ...int) {
	var acks proto.Acks
	for _, rank := range ranks {
		acks.Calls = append(acks.Calls, proto.Call{Client: uint32(rank + 1), Number: call})
	}
	b.FromLeader(wire.Frame{Message: acks})
}

func (b *bench) expect(toLeader, toClient string) {
	b.t.Helper()
	synctest.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	if got := []string{strings.Join(b.toLeader, " "), strings.Join(b.toClient, " ")}; !slices.Equal(got, []string{toLeader, toClient}) {
		b.t.Errorf("the leader got %q, want %q; the clients got %q, want %q", got[0], toLeader, got[1], toClient)
	}
	b.toLeader, b.toClient = nil, nil
}

func TestABarrierIsOneMessageEachWay(t *testing.T) {
	withProxy(t, func(b *bench) {
		for call := range uint64(3) {
			b.askAll(call, proto.Barrier{})
			b.ack(call, 0, 1, 2, 3)
			b.expect("[Barrier>1 Barrier>2 Barrier>3 Barrier>4]", "OK>1 OK>2 OK>3 OK>4")
		}
	})
}

func TestTheLeaderHearsOfAPartialBarrierWhenItMatters(t *testing.T) {
	for want, then := range map[string]func(*bench){
		"[Barrier>1]":          func(*bench) { time.Sleep(holdTime) },
		"[Barrier>1] Cancel>1": func(b *bench) { b.ask(0, 2, proto.Cancel{}) },
		"[Barrier>1 Detach>1]": func(b *bench) { b.ask(0, 0, proto.Detach{}) },
		"[Barrier>1] [Barrier>2]": func(b *bench) {
			b.FromLeader(wire.Frame{Message: proto.Flush{Role: job.GangName}})
			b.ask(1, 2, proto.Barrier{})
		},
	} {
		withProxy(t, func(b *bench) {
			b.ask(0, 2, proto.Barrier{})
			b.expect("", "")
			then(b)
			b.expect(want, "")
		})
	}
}

func TestACancelledArrivalDoesNotCountForTheNextBarrier(t *testing.T) {
	withProxy(t, func(b *bench) {
		b.ask(3, 2, proto.Barrier{})
		b.ask(3, 2, proto.Cancel{})
		b.answer(3, 2, proto.Error{}, "")
		b.expect("[Barrier>4] Cancel>4", "Error>4")
		b.askAll(3, proto.Barrier{})
		b.expect("[Barrier>1 Barrier>2 Barrier>3 Barrier>4]", "")
	})
}

func TestWritesThatComeDuringAnotherGoTogether(t *testing.T) {
	withProxy(t, func(b *bench) {
		b.askAll(2, proto.Set{})
		b.expect("[Set>1]", "")
		b.ack(2, 0)
		b.expect("[Set>2 Set>3 Set>4]", "OK>1")
		b.ask(0, 3, proto.Set{})
		b.ask(0, 4, proto.Add{})
		b.expect("[Set>1] Add>1", "")
	})
}

func TestWhatCannotChangeIsFetchedOnce(t *testing.T) {
	withProxy(t, func(b *bench) {
		get := proto.Get{Space: proto.LinksSpace, Key: []byte("k")}
		b.askAll(2, get)
		b.answer(0, 2, proto.OK{}, "=v")
		b.ask(1, 3, get)
		b.expect("Get>1", "OK=v>1 OK=v>2 OK=v>3 OK=v>4 OK=v>2")

		b.askAll(4, proto.Locate{})
		b.answer(0, 4, proto.Peers{}, "")
		b.expect("Locate>1", "Peers>1 Peers>2 Peers>3 Peers>4")

		b.askAll(5, proto.Get{Key: []byte("the user's")})
		b.expect("Get>1 Get>2 Get>3 Get>4", "")
	})
}

func TestNoReadDependsOnAnotherRankStaying(t *testing.T) {
	withProxy(t, func(b *bench) {
		b.askAll(2, proto.Get{Space: proto.LinksSpace})
		b.ask(1, 2, proto.Cancel{})
		b.expect("Get>1 Get>2 Cancel>2", "")
		b.ask(0, 0, proto.Detach{})
		b.expect("Get>3 Get>4", "")
	})
}

func TestPMIsKeysAreFetchedAgainAfterItsBarrier(t *testing.T) {
	withProxy(t, func(b *bench) {
		get := proto.Get{Space: proto.PMISpace, Now: true}
		b.ask(0, 2, get)
		b.answer(0, 2, proto.OK{}, "=old")
		b.ask(1, 2, get)
		b.expect("Get>1", "OK=old>1 OK=old>2")
		b.askAll(3, proto.Barrier{Space: proto.PMISpace})
		b.ack(3, 0, 1, 2, 3)
		b.ask(1, 4, get)
		b.expect("[Barrier>1 Barrier>2 Barrier>3 Barrier>4] Get>2", "OK>1 OK>2 OK>3 OK>4")
	})
}

func TestWatchersShareOneSubscription(t *testing.T) {
	withProxy(t, func(b *bench) {
		b.ask(0, 2, proto.Watch{})
		b.FromLeader(wire.Frame{Message: proto.Left{Role: job.GangName, Ranks: []proto.Error{{Rank: 7}}}})
		b.ask(1, 2, proto.Watch{})
		b.FromLeader(wire.Frame{Message: proto.AbortTask{Role: job.GangName, Ranks: job.RankSet{1}}})
		b.expect("Watch>0", "OK>1 Left>1 Left>2 OK>2 TaskOver>2")
	})
}

func TestARankOfAnEarlierAttemptIsLeftToTheLeader(t *testing.T) {
	withProxy(t, func(b *bench) {
		b.SetView(job.LocalView{Role: job.GangName, Attempt: 1, Share: job.Share{Count: 1}, Incarnations: []int{1}}, false)
		b.ask(0, 2, proto.Barrier{})
		b.ask(8, 1, proto.Hello{Version: wire.Version})
		b.expect("Barrier>1 Hello>9", "")
	})
}
