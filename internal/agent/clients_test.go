package agent

import (
	"io"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// A relay is an agent without children or a socket, between a leader and a client that the test plays.
type relay struct {
	leader, client     wire.Link
	atLeader, atClient []wire.Frame
}

func withRelay(t *testing.T, play func(*relay)) {
	synctest.Test(t, func(*testing.T) {
		var r relay
		config := Config{Spec: job.NewSpec(job.Join), Log: slog.New(slog.DiscardHandler), Console: output.NewConsole(io.Discard, io.Discard, output.Traits{}, nil)}
		r.leader, config.Leader = wire.Pipe()
		a := newAgent(config)
		ours, theirs := wire.Pipe()
		r.client = theirs
		go a.loop.Run()
		go a.followLeader()
		go a.serveClient(ours, 0)
		go wire.Serve(r.leader, func(f wire.Frame) { r.atLeader = append(r.atLeader, f) })
		go wire.Serve(r.client, func(f wire.Frame) { r.atClient = append(r.atClient, f) })
		synctest.Wait()

		play(&r)

		r.client.Close()
		r.leader.Close()
		time.Sleep(time.Hour)
	})
}

func TestAClientsQuestionsWaitForTheAnswers(t *testing.T) {
	withRelay(t, func(r *relay) {
		for call := range uint64(maxQuestions + 10) {
			r.client.Send(wire.Frame{Message: proto.Get{}, Call: call + 1})
		}
		for answered := range 3 {
			synctest.Wait()
			if len(r.atLeader) != maxQuestions+answered {
				t.Errorf("with %d answered, the leader has %d questions", answered, len(r.atLeader))
			}
			r.leader.Send(wire.Frame{Message: proto.OK{}, Call: uint64(answered + 1), Client: 1})
		}
	})
}

// FuzzRelay plays messages from both sides, two bytes for each, but for those that would start a process. A client
// must never be heard as the agent or as another client, nor hear what is meant for another.
func FuzzRelay(f *testing.F) {
	messages := func(n int) []any {
		return []any{
			proto.Hello{Rank: n, Attempt: n}, proto.Enlist{StackSignal: 1}, proto.Dump{}, proto.Result{Rank: n}, proto.Get{},
			proto.Place{}, proto.OK{}, proto.Error{}, proto.Queue{Ranks: job.RankSet{n}}, proto.Probe{Depth: proto.Depth(n)},
			proto.Progress{What: "a wait"}, job.Signal{Role: job.GangName}, job.Dismiss{}, job.Clear{}, job.Notice{},
			job.Exited{}, job.Record{}, proto.Flush{}, proto.Left{}, proto.Detach{}, job.End{},
		}
	}
	var fromClient, fromLeader []byte
	for what := range byte(len(messages(0))) {
		fromClient, fromLeader = append(fromClient, what, 4), append(fromLeader, what, 1, what, 3, what, 5)
	}
	f.Add(fromClient)
	f.Add(fromLeader)
	f.Fuzz(func(t *testing.T, script []byte) {
		withRelay(t, func(r *relay) {
			const clients, leaders = 1000, 2000 // the calls show who began a frame
			for ; len(script) >= 2; script = script[2:] {
				all, number := messages(int(int8(script[1]))), uint32(script[1]>>1&3)
				from, call := r.client, uint64(clients)
				if script[1]&1 == 1 {
					from, call = r.leader, leaders+uint64(number)
				}
				from.Send(wire.Frame{Message: all[int(script[0])%len(all)], Call: call, Client: number})
				synctest.Wait()
			}
			for _, f := range r.atLeader {
				if f.Call == clients && f.Client != 1 {
					t.Errorf("the leader got %+v", f)
				}
			}
			for _, f := range r.atClient {
				if f.Call != leaders+1 || f.Client != 0 {
					t.Errorf("the client got %+v", f)
				}
			}
		})
	})
}
