package status

import (
	"fmt"
	"strings"
	"testing"

	"github.com/muster/muster/internal/job"
)

func asleep(size int) []Rank {
	ranks := make([]Rank, size)
	for i := range ranks {
		ranks[i] = Rank{Rank: i, Host: fmt.Sprint("n", i/8), PID: 100 + i, State: Sleeping, Silent: 41, Memory: int64(100+i) << 20}
	}
	return ranks
}

func inAllReduce(missing int) *Wait {
	set := job.RankSet{missing}
	return &Wait{Kind: InCollective, What: "an allreduce", For: set.String(), Missing: set, Seconds: 41}
}

func TestAThousandRanksFitOnAScreen(t *testing.T) {
	s := Status{Size: 1000, Nodes: 125, Diagnosis: "waiting", Ranks: asleep(1000)}
	for i := range s.Ranks {
		s.Ranks[i].Wait = inAllReduce(617)
	}
	s.Ranks[617].Wait, s.Ranks[617].State = nil, Stopped
	var page strings.Builder
	s.WriteTable(&page, false)
	want := `RANKS          HOST       PID  STATE     CPU  MEMORY      SILENT  WAITING
0-616,618-999  125 hosts  -    sleeping  0%   100M..1.1G  41s     41s in an allreduce for 617
617            n77        717  stopped   0%   717M        41s     -
`
	if _, table, _ := strings.Cut(page.String(), "\n\n"); table != want {
		t.Errorf("got\n%s", table)
	}
}

func TestTextFromRanksStaysText(t *testing.T) {
	const hostile = "a\x1b]0;title\a\x1b[2J\r\u009b\u202e\"\\\nb"
	s := Status{Name: hostile, Diagnosis: hostile, Pool: &Pool{}, Ranks: asleep(1)}
	r := &s.Ranks[0]
	r.Host, r.Task, r.Stack, r.Wait = hostile, hostile, hostile, &Wait{Kind: ForKey, What: hostile}
	var page strings.Builder
	s.WriteTable(&page, false)
	if shown := page.String() + r.Wait.String() + strings.Join(s.Stacks(), ""); strings.ContainsAny(shown, "\x1b\a\r\u009b\u202e") {
		t.Errorf("got %q", shown)
	}
}
