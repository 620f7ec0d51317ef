package rendezvous

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/launch/engine"
)

var (
	addrs   = []string{"10.0.0.1:5", "[fd00::1]:5"}
	anyPort job.PortRange
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func step(name string) engine.Placement {
	// The descriptor is not open: Slurm's PMI must be left to the ranks.
	return engine.Placement{Engine: "slurm", Count: 2, Job: name, MPI: true, PMIFD: 999}
}

func limit(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func TestFolder(t *testing.T) {
	t.Setenv("MUSTER_DIR", t.TempDir())
	ctx, agent := limit(t, time.Minute), must(Open(step("a"), nil, anyPort))
	other := must(must(Open(step("b"), nil, anyPort)).Announce(ctx, addrs))
	if _, err := agent.Find(limit(t, time.Millisecond)); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "MUSTER_SECRET") {
		t.Errorf("without a leader: %v", err)
	}
	// The second leader is that of a requeued job.
	for _, addrs := range [][]string{{"10.0.0.9:1"}, addrs} {
		leader := must(Open(step("a"), nil, anyPort))
		want := must(leader.Announce(ctx, addrs))
		if got := must(agent.Find(ctx)); !reflect.DeepEqual(got, want) || bytes.Equal(got.Secret, other.Secret) {
			t.Errorf("got %s, want %s", got, want)
		}
		if bytes.Contains(must(os.ReadFile(leader.Files()[0])), want.Secret) {
			t.Error("the secret is in the file")
		}
	}
}

func TestSecretAloneSufficesWhereTheFirstHostIsKnown(t *testing.T) {
	t.Setenv("MUSTER_DIR", os.DevNull+"/state")
	p := step(fmt.Sprint("job-", os.Getpid()))
	p.FirstHost = "127.0.0.1"
	if _, err := Open(p, nil, anyPort); err == nil || !strings.Contains(err.Error(), "or set MUSTER_SECRET; under pyxis, srun --container-mount-home") {
		t.Errorf("without a secret: %v", err)
	}
	inRange := job.PortRange{First: 7000, Last: 7001}
	ctx, leader, agent := limit(t, time.Minute), must(Open(p, []byte("s"), inRange)), must(Open(p, []byte("s"), inRange))
	must(leader.Announce(ctx, addrs))
	if ports := slices.Sorted(slices.Values(leader.Ports())); !slices.Equal(ports, []int{7000, 7001}) {
		t.Errorf("the leader would listen on one of %v", ports)
	}
	tried := []string{must(agent.Find(ctx)).Addrs[0], must(agent.Find(ctx)).Addrs[0]}
	slices.Sort(tried)
	if !slices.Equal(tried, []string{"127.0.0.1:7000", "127.0.0.1:7001"}) {
		t.Errorf("the agent tried %v first", tried)
	}
}

func TestNoWay(t *testing.T) {
	for _, fd := range []int{-1, 999} {
		if _, err := Open(engine.Placement{Engine: "hydra", PMIFD: fd}, nil, anyPort); err == nil || !strings.Contains(err.Error(), "--leader") {
			t.Errorf("descriptor %d: %v", fd, err)
		}
	}
}

// hydra returns a task of a PMI server that keeps its keys in values and never answers the command ignored.
func hydra(t *testing.T, values *sync.Map, ignored string) (p engine.Placement, finalized chan struct{}) {
	fds := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0))
	t.Cleanup(func() { syscall.Close(fds[0]) })
	finalized = make(chan struct{})
	go func() {
		conn := os.NewFile(uintptr(fds[1]), "pmi")
		defer conn.Close()
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			f := strings.Fields(lines.Text())
			reply := map[string]string{
				"cmd=init": "response_to_init", "cmd=get_maxes": "maxes keylen_max=64 vallen_max=1024",
				"cmd=get_my_kvsname": "my_kvsname kvsname=k", "cmd=barrier_in": "barrier_out",
			}[f[0]]
			switch f[0] {
			case "cmd=put":
				values.Store(f[2], f[3])
				reply = "put_result"
			case "cmd=get":
				value, _ := values.Load(f[2])
				reply = fmt.Sprint("get_result ", value)
			case "cmd=finalize":
				close(finalized)
				reply = "finalize_ack"
			}
			if f[0] != "cmd="+ignored {
				fmt.Fprintf(conn, "cmd=%s\n", reply)
			}
		}
	}()
	return engine.Placement{Engine: "hydra", Count: 2, MPI: true, PMIFD: fds[0]}, finalized
}

func TestPMI(t *testing.T) {
	for _, secret := range []string{"", "mine"} {
		ctx, values := limit(t, time.Minute), new(sync.Map)
		open := func(secret string) *Point {
			p, _ := hydra(t, values, "")
			return must(Open(p, []byte(secret), anyPort))
		}
		want, agent := must(open(secret).Announce(ctx, addrs)), open(secret)
		for range 2 {
			if got := must(agent.Find(ctx)); !reflect.DeepEqual(got, want) || len(got.Secret) == 0 {
				t.Errorf("got %s, want %s", got, want)
			}
		}
		for _, value := range values.Range {
			if value == "value=mine" {
				t.Error("the engine saw the user's secret")
			}
		}
		if _, err := open(strings.TrimPrefix("mine", secret)).Find(ctx); err == nil {
			t.Error("agents with and without a secret agreed")
		}
	}
}

func TestCloseOutlastsASilentServer(t *testing.T) {
	p, finalized := hydra(t, new(sync.Map), "finalize")
	leader := must(Open(p, nil, anyPort))
	must(leader.Announce(limit(t, time.Minute), addrs))
	leader.Close()
	<-finalized
}
