package leader

import (
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/muster/muster/internal/framework"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// A stage is a leader whose two agents, of two ranks each, are played by the test. It runs under synctest.
type stage struct {
	*Leader
	links [2]wire.Link

	mu    sync.Mutex
	heard [2][]wire.Frame
}

// The clients that a stage begins with: each rank is the client of its own number plus one.
const stageRanks, driverClient = 4, 5

func onStage(t *testing.T, mode job.Mode, play func(*stage)) {
	synctest.Test(t, func(*testing.T) {
		s, spec := new(stage), job.NewSpec(mode)
		spec.Nodes, spec.Gang().Ranks, spec.Gang().Command.Args = 2, stageRanks, []string{"program"}
		spec.Frameworks = []string{framework.TensorRT} // which needs no port
		if mode == job.Drive {
			spec.Role(job.DriverName).Command.Args = []string{"driver"}
		}
		s.Leader, s.links[0] = Start(Config{Spec: spec, Log: slog.New(slog.DiscardHandler)})
		ours, theirs := wire.Pipe()
		s.links[1] = theirs
		go s.serveAgent(ours)
		for node, link := range s.links {
			go wire.Serve(link, func(f wire.Frame) {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.heard[node] = append(s.heard[node], f)
			})
			s.say(node, wire.Frame{Message: proto.Join{Version: wire.Version, Mode: mode, Nodes: 2, Ranks: stageRanks, Node: job.Node{Index: node}}})
		}
		for rank := range stageRanks {
			s.ask(uint32(rank+1), 1, proto.Hello{Version: wire.Version, Rank: rank})
			if spec.Gang().Kind == job.Workers {
				s.ask(uint32(rank+1), 0, proto.Enlist{})
			}
		}
		s.ask(driverClient, 1, proto.Hello{Version: wire.Version, Rank: job.Nobody})
		s.ask(driverClient, 1, proto.Open{Worker: job.Command{Args: []string{"w"}}})

		play(s)

		s.links[0].Close()
		s.Wait()
		time.Sleep(time.Hour) // for the timers that are left
	})
}

// heardBy returns all that the leader has sent an agent, once it has no more to say.
func (s *stage) heardBy(node int) []wire.Frame {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.heard[node]
}

func (s *stage) ended() bool {
	return slices.ContainsFunc(s.heardBy(0), func(f wire.Frame) bool { _, end := f.Message.(job.End); return end })
}

// say returns what the leader then sends that agent.
func (s *stage) say(node int, frames ...wire.Frame) []wire.Frame {
	before := len(s.heardBy(node))
	for _, f := range frames {
		s.links[node].Send(f)
	}
	return s.heardBy(node)[before:]
}

// ask returns the reply, or nil if there is none yet.
func (s *stage) ask(client uint32, call uint64, request any) any {
	node := 0
	if client == 3 || client == 4 {
		node = 1
	}
	for _, f := range s.say(node, wire.Frame{Message: request, Call: call, Client: client}) {
		if acks, _ := f.Message.(proto.Acks); slices.Contains(acks.Calls, proto.Call{Client: client, Number: call}) {
			return proto.OK{}
		}
		if f.Client == client && f.Call == call {
			return f.Message
		}
	}
	return nil
}

// stopped is the exit of a rank of the latest attempt, which was told to end.
func (s *stage) stopped(rank int) job.Exited {
	exit := job.Exit{Process: ofGang(rank), Stopped: true}
	for _, f := range s.heardBy(0) {
		if view, isView := f.Message.(job.LocalView); isView && view.Role == job.GangName {
			exit.Incarnation = view.Attempt
		}
	}
	return job.Exited{Exit: exit}
}

func ofGang(rank int) job.Process { return job.Process{Role: job.GangName, Rank: rank} }

var driver = job.Process{Role: job.DriverName, Rank: job.Nobody}

// ending returns the first order to end the ranks, or the job.
func (s *stage) ending() any {
	for _, f := range s.heardBy(0) {
		switch f.Message.(type) {
		case job.Signal, job.Dismiss, job.End:
			return f.Message
		}
	}
	return nil
}

// requests are what a client may say without asking for the end of anything, with n for each number.
func requests(n int) []any {
	key, ranks := []byte{byte(n)}, []job.RankSet{nil, {}, {n}, {0, n}, {n, n + 1}}[n&7%5]
	space := []proto.Space{proto.UserSpace, proto.PMISpace, proto.InitSpace, "none"}[n&3]
	return []any{
		proto.Hello{Version: wire.Version, Rank: n}, proto.Hello{Version: wire.Version, Attempt: n}, proto.Detach{},
		proto.Cancel{}, proto.Get{Space: space, Key: key}, proto.Set{Space: space, Key: key}, proto.Add{Key: key, Delta: int64(n)},
		proto.Wait{Keys: [][]byte{key, {0}}}, proto.Barrier{Space: space}, proto.Locate{}, proto.Watch{}, proto.Heartbeat{},
		proto.Waiting{What: "a call", Ranks: ranks}, proto.Waiting{}, proto.Inspect{Depth: proto.Depth(n), Own: n&1 == 0},
		proto.Exec{Node: n}, proto.AgentStarted{Ticket: uint64(n)}, proto.Open{Worker: job.Command{Args: []string{"w"}}, Size: n},
		proto.DescribeWorld{World: n}, proto.GetInWorld{World: n, Key: key}, proto.Fence{Members: []job.MPIRanks{{World: 1, Ranks: ranks}, {World: n}}},
		proto.Publish{Name: key, Once: n&1 == 0}, proto.Lookup{Name: key, Wait: true}, proto.Unpublish{Name: key},
		proto.Spawn{Apps: []job.App{{Command: job.Command{Args: []string{"w"}}, Ranks: n}}},
		proto.Enlist{}, proto.Stage{}, proto.Submit{Ranks: ranks, Gather: n&1 == 0, Timeout: time.Duration(n) * time.Second},
		proto.Withdraw{Task: uint64(n)}, proto.Result{}, proto.Result{Error: "failed"}, proto.Result{Error: "lost rank 1, which has left"},
		proto.Item{Task: uint64(n)}, proto.Output{Driver: uint64(n)}, proto.OK{}, job.StopAsked{}, job.Exited{},
	}
}

// events are what an agent may say, and the requests that end ranks.
func events(n int) []any {
	exit := job.Exit{Process: ofGang(n), Code: n & 1, Stopped: n&2 == 0}
	return []any{
		job.Exited{Exit: exit}, job.Exited{Exit: job.Exit{Process: ofGang(n), Code: 1}}, job.Raised{Process: ofGang(n)},
		job.Cleared{Role: job.GangName, Node: n & 1, Exits: []job.Exit{exit}}, job.Signalled{Signal: 15, Again: n == 0}, job.Failed{ExitCode: n},
		job.OutputLost{}, job.StopAsked{Now: n == 0}, job.Notice{}, proto.Probed{}, proto.Join{}, proto.Watch{},
		proto.Batch{Requests: []proto.Batched{{Call: proto.Call{Client: uint32(n), Number: 1}, Barrier: &proto.Barrier{}}, {}}},
	}
}

// FuzzPeers plays a script of four bytes a step: who speaks, what they say, a number in it, and its call. Clients
// must not be able to end the job by mistake. Whatever anybody says, the leader must go on answering, and must come to
// a verdict once it is told to.
func FuzzPeers(f *testing.F) {
	const agents, pause, restart, leave = 8, 10, 11, 12 // the speakers below these are clients
	for mode := range byte(3) {
		var clients []byte
		for what := range byte(len(requests(0))) {
			clients = append(clients, what%5, what, 1, what%3, driverClient-1, what, 0, what)
		}
		f.Add(mode, clients)
		f.Add(mode, []byte{4, 20, 0, 2, 0, 23, 0, 1, pause, 0, 9, 0, 4, 20, 0, 3, restart, 0, 0, 0, agents, 0, 0, 0})
		f.Add(mode, []byte{agents, 1, 0xff, 0, agents, 1, 0xfb, 0, agents + 1, 1, 3, 0, leave, 0, 0, 0})
	}
	f.Fuzz(func(t *testing.T, mode byte, script []byte) {
		onStage(t, []job.Mode{job.Run, job.Serve, job.Drive}[mode%3], func(s *stage) {
			onlyClients := true
			for ; len(script) >= 4; script = script[4:] {
				who, what, n, call := int(script[0]%(leave+1)), int(script[1]), int(int8(script[2])), uint64(script[3])
				onlyClients = onlyClients && (who < agents || who == pause)
				switch {
				case who < agents:
					all := requests(n)
					s.ask(uint32(who+1), call, all[what%len(all)])
				case who == pause:
					time.Sleep(time.Duration(n%10) * time.Second)
				case who == restart:
					s.ask(driverClient, call, proto.Open{Worker: job.Command{Args: []string{"w"}}, Restart: true})
				case who == leave:
					s.links[1].Close()
				default:
					all := events(n)
					s.say(who-agents, wire.Frame{Message: all[what%len(all)], Call: call})
				}
			}
			if onlyClients && s.ending() != nil {
				t.Errorf("clients alone brought about %+v", s.ending())
			}
			const newcomer = 99
			if _, placed := s.ask(newcomer, 1, proto.Hello{Version: wire.Version, Rank: job.Nobody}).(proto.Place); !placed && !s.ended() {
				t.Error("the leader no longer answers")
			}
			s.ask(newcomer, 2, proto.Stop{Now: true})
			for range 2 { // a restart may have begun
				for rank := range stageRanks {
					s.say(rank/2, wire.Frame{Message: s.stopped(rank)})
				}
				s.say(0, wire.Frame{Message: job.Exited{Exit: job.Exit{Process: driver}}}, wire.Frame{Message: job.Cleared{Role: driver.Role}})
				time.Sleep(30 * time.Second)
				for node := range s.links {
					if s.say(node, wire.Frame{Message: job.Cleared{Role: job.GangName, Node: node}}); s.ended() {
						return
					}
				}
			}
			t.Error("the job does not end")
		})
	})
}
