package diagnose

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/testkit"
)

// TestCollectives plays the scenarios in testdata. "job N" begins one, with N ranks that all answer.
func TestCollectives(t *testing.T) {
	var ranks []status.Rank
	var records Records
	var groups map[string]Position
	testkit.Play(t, func(t *testing.T, line testkit.Line) []string {
		set, _ := job.ParseRankSet(line.Arg)
		switch line.Verb {
		case "job":
			ranks, records, groups = nil, Records{}, map[string]Position{"": {Members: []Run{{0, line.Int("") - 1, 1}}, OnDevice: line.Has("gpu")}}
			for rank := range line.Int("") {
				ranks = append(ranks, status.Rank{Rank: rank, State: status.Sleeping, At: "data.py:14"})
				records.Ranks = append(records.Ranks, Sighting{Rank: rank, Known: true, Waited: 41})
			}
		case "group":
			g := Position{Group: line.Text("name")}
			for _, rank := range set {
				g.Members = append(g.Members, Run{rank, rank, 1})
			}
			groups[g.Group] = g
		case "wait", "ended", "done":
			p := groups[line.Text("in")]
			p.Ranks, p.Entered, p.Waits, p.Ended = set, int64(line.Int("seq")), line.Verb != "done", line.Verb == "ended"
			p.Call = Call{Seq: p.Entered, Op: "all_reduce", Data: "4 float32", Site: "train.py:88"}
			if line.Has("op") {
				p.Op, p.Site = line.Text("op"), "train.py:90"
			}
			if line.Has("data") {
				p.Data = strings.ReplaceAll(line.Text("data"), "_", " ")
			}
			records.Positions = append(records.Positions, p)
		case "busy", "unseen":
			for _, rank := range set {
				records.Ranks[rank].Known, records.Ranks[rank].Busy = false, line.Verb == "busy"
			}
		case "uses":
			use := GroupUsage{Group: line.Text("in"), Begun: 0b111111}
			if line.Has("pause") {
				use.Begun = 0b110011
			}
			for part, text := range strings.Split(line.Text("shares"), ",") {
				use.Shares[part], _ = strconv.ParseFloat(text, 64)
			}
			for _, rank := range set {
				u := &records.Ranks[rank].Usage
				u.Seconds, u.Samples, u.Groups = 60, 1200, append(u.Groups, use)
				if line.Has("samples") {
					u.Samples = line.Int("samples")
				}
				for part, share := range use.Shares {
					u.Shares[part] += share
				}
			}
		case "status":
			Apply(ranks, records)
			text, suspects := Stall(ranks)
			return []string{text, fmt.Sprintf("suspects [%s]", suspects)}
		case "slow":
			Apply(ranks, records)
			return []string{fmt.Sprintf("[%s]", Stragglers(ranks))}
		case "failure":
			Apply(ranks, records)
			holdup := FindHoldup(status.Status{Ranks: ranks}, line.Int(""))
			return []string{fmt.Sprintf("[%s]", holdup.Line), fmt.Sprintf("suspects [%s]", holdup.Suspects)}
		default:
			t.Fatalf("unknown line %q", line.Verb)
		}
		return nil
	})
}

const manyRanks, perAgent, lateRank = 10_000, 8, 4321

// answers are those of the agents of a job in which each machine is a tensor-parallel group, and the ranks with one
// local rank are a data-parallel one. One rank is stuck, its machine waits for it, and all others for that machine.
func answers(t testing.TB) (encoded [][]byte) {
	for first := 0; first < manyRanks; first += perAgent {
		var records Records
		for rank := first; rank < first+perAgent; rank++ {
			lateMachine, own := first == lateRank/perAgent*perAgent, job.RankSet{rank}
			world := Position{Ranks: own, Group: "world", Members: []Run{{0, manyRanks - 1, 1}}, Entered: 3}
			tensor := Position{Ranks: own, Group: fmt.Sprint("tensor", first), Members: []Run{{first, first + perAgent - 1, 1}}, Entered: 50}
			data := Position{Ranks: own, Group: fmt.Sprint("data", rank-first), Members: []Run{{rank - first, manyRanks - 1, perAgent}}, Entered: 7}
			tensor.Waits, data.Waits = lateMachine && rank != lateRank, !lateMachine
			if lateMachine {
				data.Entered--
			}
			if rank == lateRank {
				tensor.Entered--
			}
			usage := Usage{Seconds: 60, Samples: 1200, Shares: Shares{0.21, 0.22, 0.23, 0.24, 0.25, 0.61}}
			for _, p := range []Position{world, tensor, data} {
				p.Call = Call{Seq: p.Entered, Op: "all_reduce", Data: "4 float32", Site: "train.py:88"}
				records.Positions = append(records.Positions, p)
				usage.Groups = append(usage.Groups, GroupUsage{Group: p.Group, Shares: Shares{0.11, 0.12, 0.13, 0.14, 0.15, 0.16}, Begun: 0b111111})
			}
			records.Ranks = append(records.Ranks, Sighting{Rank: rank, Known: true, Waited: 41, Usage: usage})
		}
		records.Positions = Merge(records.Positions)
		if len(records.Positions) > 3+perAgent {
			t.Fatalf("an agent sends %d positions", len(records.Positions))
		}
		answer, _ := json.Marshal(records)
		encoded = append(encoded, answer)
	}
	return encoded
}

// diagnoseMany does the leader's part.
func diagnoseMany(t testing.TB, answers [][]byte) {
	var all Records
	for _, answer := range answers {
		var records Records
		json.Unmarshal(answer, &records)
		all.Positions, all.Ranks = append(all.Positions, records.Positions...), append(all.Ranks, records.Ranks...)
	}
	ranks := make([]status.Rank, manyRanks)
	for i := range ranks {
		ranks[i] = status.Rank{Rank: i, State: status.Sleeping}
	}
	Apply(ranks, all)
	if line, suspects := Stall(ranks); !slices.Equal(suspects, job.RankSet{lateRank}) || len(line) > 500 || Stragglers(ranks) != "" {
		t.Fatalf("suspects %v: %s", suspects, line)
	}
}

func TestOneOfTenThousandRanksIsFound(t *testing.T) { diagnoseMany(t, answers(t)) }

func BenchmarkTenThousandRanks(b *testing.B) {
	encoded := answers(b)
	for b.Loop() {
		diagnoseMany(b, encoded)
	}
}
