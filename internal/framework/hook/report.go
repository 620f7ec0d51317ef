package hook

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/diagnose"
	"github.com/muster/muster/internal/observe/status"
)

// shortestWait is the least that counts as a wait.
const shortestWait = time.Second

// Report is a watcher's answer.
type Report struct {
	Calls  []call // one for each group
	Stacks string // as faulthandler writes them
	Unseen string // why it cannot see the collectives
	Usage  diagnose.Usage
	Final  bool // the process is exiting
}

// call is a record of torch's flight recorder: the oldest of its group that is unfinished, or else the last.
type call struct {
	Group              string
	Members            []diagnose.Run
	Entered, Seq       int64
	Name               string // as in "nccl:all_reduce" or "nccl:send 0->1"
	Inputs, Outputs    tensors
	Peer               *int
	Frames             []string
	Age                float64
	Pending, Destroyed bool
}

type tensors struct {
	Sizes [][]int64
	Types []string
}

// Positions says where the rank is in each group, and how long it has waited. age is the report's own. After a
// failure the rank's last call counts as a wait too, since gloo records one that timed out as finished.
func (r *Report) Positions(age time.Duration, afterFailure bool) (positions []diagnose.Position, waited status.Seconds) {
	calls := slices.DeleteFunc(slices.Clone(r.Calls), func(c call) bool { return c.Destroyed && !afterFailure })
	slices.SortFunc(calls, func(a, b call) int { return cmp.Compare(b.Age, a.Age) })
	waitsIn := slices.IndexFunc(calls, func(c call) bool { return c.Pending && (afterFailure || c.Age+age.Seconds() >= shortestWait.Seconds()) })
	if waitsIn < 0 && afterFailure {
		waitsIn = len(calls) - 1
	}
	for i, c := range calls {
		p := diagnose.Position{Group: c.Group, Members: c.Members, Entered: c.Entered, OnDevice: strings.HasPrefix(c.Group, "nccl:")}
		p.Call = diagnose.Call{Seq: c.Seq, Op: c.op(), Data: c.data(), Site: status.Place(c.Frames), Peer: c.Peer}
		if i == waitsIn {
			p.Waits, p.Ended, waited = true, !c.Pending, status.Seconds(c.Age)
			p.Site = cmp.Or(p.Site, status.PlaceOfMain(r.Stacks))
			if c.Pending {
				waited += status.Seconds(age.Seconds())
			}
		}
		positions = append(positions, p)
	}
	return positions, status.Seconds(waited.Duration().Round(time.Millisecond).Seconds())
}

func (c call) op() string {
	_, name, _ := strings.Cut(c.Name, ":")
	name, _, _ = strings.Cut(name, " ")
	if name == "all_reduce_barrier" {
		return "barrier"
	}
	return strings.TrimPrefix(name, "_")
}

var typeNames = map[string]string{
	"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
}

// data describes what all ranks must agree on, for the operations where that is known.
func (c call) data() string {
	t := c.Inputs
	switch c.op() {
	case "all_reduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "all_gather", "all_gather_base":
	case "scatter", "reduce_scatter", "reduce_scatter_base":
		t = c.Outputs
	default:
		return ""
	}
	if len(t.Types) == 0 {
		return ""
	}
	var elements int64
	for _, shape := range t.Sizes {
		n := int64(1)
		for _, length := range shape {
			n *= length
		}
		elements += n
	}
	return fmt.Sprint(elements, " ", cmp.Or(typeNames[t.Types[0]], strings.ToLower(t.Types[0])))
}
