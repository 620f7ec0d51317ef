package pmi

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/muster/muster/internal/job"
)

// recorder is a backend that notes its calls.
type recorder struct {
	values  map[string]string
	calls   []string
	failure error
}

func newRecorder() *recorder { return &recorder{values: map[string]string{}} }

func (r *recorder) Init()          { r.calls = append(r.calls, "init") }
func (r *recorder) Finalize()      { r.calls = append(r.calls, "finalize") }
func (r *recorder) Barrier() error { r.calls = append(r.calls, "barrier"); return r.failure }
func (r *recorder) Abort(code int, message string) {
	r.calls = append(r.calls, fmt.Sprintf("abort %d %s", code, message))
}

func (r *recorder) Put(key, value string) error {
	r.values[key] = value
	return r.failure
}

func (r *recorder) Get(key string) (string, bool) {
	value, ok := r.values[key]
	return value, ok
}

func (r *recorder) Notice(err error) { r.calls = append(r.calls, "notice "+err.Error()) }

func (r *recorder) Publish(service, port string) error { return r.Put(service, port) }

func (r *recorder) Lookup(service string) (string, error) { return r.values[service], r.failure }

func (r *recorder) Unpublish(service string) error {
	r.calls = append(r.calls, "unpublish "+service)
	return r.failure
}

func (r *recorder) Spawn(apps []job.App, keys map[string]string) error {
	for _, app := range apps {
		r.calls = append(r.calls, fmt.Sprintf("spawn %d of %q in %q on %q with %v", app.Ranks, app.Command.Args, app.Command.Dir, app.Hosts, keys))
	}
	return r.failure
}

// script is a peer that has said all that it will say.
type script struct {
	io.Reader
	heard bytes.Buffer
}

func (s *script) Write(p []byte) (int, error) { return s.heard.Write(p) }

var testJob = Job{Name: "job", Size: 4, Mapping: "(vector,(0,1,4))"}

// converse checks a dialogue in which replies are marked with "< ".
func converse(t *testing.T, job Job, b Backend, dialogue ...string) {
	t.Helper()
	var requests, want string
	for _, line := range dialogue {
		if reply, ok := strings.CutPrefix(line, "< "); ok {
			want += reply + "\n"
		} else {
			requests += line + "\n"
		}
	}
	peer := &script{Reader: strings.NewReader(requests)}
	if err := Serve(peer, job, b); err != nil || peer.heard.String() != want {
		t.Errorf("error %v, replies:\n%swant:\n%s", err, &peer.heard, want)
	}
}

func TestServeAnswersARank(t *testing.T) {
	b := newRecorder()
	converse(t, testJob, b,
		"cmd=init pmi_version=1 pmi_subversion=2", "< cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
		"cmd=get_maxes", "< cmd=maxes rc=0 kvsname_max=128 keylen_max=64 vallen_max=768",
		"cmd=get_appnum", "< cmd=appnum rc=0 appnum=0",
		"cmd=get_my_kvsname", "< cmd=my_kvsname rc=0 kvsname=job",
		"cmd=get_universe_size", "< cmd=universe_size rc=0 size=4",
		"cmd=get kvsname=job key=PMI_process_mapping", "< cmd=get_result rc=0 value=(vector,(0,1,4))",
		"cmd=get kvsname=job key=k", "< cmd=get_result rc=-1 msg=key_not_found",
		"cmd=put kvsname=job key=k value= a=b key=c value=d ", "< cmd=put_result rc=0",
		"cmd=barrier_in", "< cmd=barrier_out rc=0",
		"cmd=get kvsname=job key=k", "< cmd=get_result rc=0 value= a=b key=c value=d ",
		"cmd=finalize", "< cmd=finalize_ack rc=0",
		"cmd=abort exitcode=7 message=no more data",
		"cmd=abort",
	)
	if want := []string{"init", "barrier", "finalize", "abort 7 no more data", "abort 1 "}; !slices.Equal(b.calls, want) {
		t.Errorf("calls %q, want %q", b.calls, want)
	}
}

func TestServeRefusesAndGoesOn(t *testing.T) {
	b := newRecorder()
	b.failure = errors.New("rank 2 left\nrc=0")
	converse(t, Job{Name: "job", Size: 4}, b,
		"cmd=init pmi_version=2 pmi_subversion=0", "< cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1",
		"cmd=get kvsname=job key=PMI_process_mapping", "< cmd=get_result rc=-1 msg=key_not_found",
		"cmd=put kvsname=job key=k", "< cmd=put_result rc=-1 msg=put_needs_a_key_and_a_value",
		"cmd=put key=k value="+strings.Repeat("v", 3*lineMax), "< cmd=put_result rc=-1 msg=key_or_value_too_long",
		"cmd=put key=k value=v", "< cmd=put_result rc=-1 msg=rank_2_left_rc_0",
		"cmd=barrier_in", "< cmd=barrier_failed:rank_2_left_rc_0 rc=-1",
		"cmd=publish_name service=s", "< cmd=publish_result rc=-1 msg=publish_name_needs_a_service_and_a_port",
		"cmd=lookup_name service=s", "< cmd=lookup_result rc=-1 msg=rank_2_left_rc_0",
		"mcmd=spawn", "info_key_0=hostfile", "info_val_0=f", "endcmd", `< cmd=spawn_result rc=-1 msg=the_info_key_"hostfile"_is_not_supported`,
	)
	if !slices.Equal(b.calls, []string{"barrier", `notice MPI_Comm_spawn: the info key "hostfile" is not supported`}) {
		t.Errorf("calls %q", b.calls)
	}
}

func TestServePublishesAndSpawns(t *testing.T) {
	b, long := newRecorder(), strings.Repeat("x", 2*lineMax)
	converse(t, testJob, b,
		"cmd=publish_name service=my service port=tag#0$a=b", "< cmd=publish_result rc=0",
		"cmd=lookup_name service=my service", "< cmd=lookup_result rc=0 port=tag#0$a=b",
		"cmd=unpublish_name service=my service", "< cmd=unpublish_result rc=0",
		"mcmd=spawn", "nprocs=2", "execname=a", "totspawns=2", "spawnssofar=1", "arg1=x=1", "nprocs=3", "arg2=", "argcnt=2",
		"preput_num=1", "preput_key_0=k", "preput_val_0=v", "info_num=1", "info_key_0=host", "info_val_0=n1,n2", "endcmd",
		"mcmd=spawn", "nprocs=1", "execname=b", "totspawns=2", "spawnssofar=2", "argcnt=1", "arg1="+long,
		"info_num=2", "info_key_0=wdir", "info_val_0=/w", "info_key_1=path", "info_val_1=.", "endcmd", "< cmd=spawn_result rc=0",
	)
	want := []string{
		"unpublish my service",
		`spawn 2 of ["a" "x=1\nnprocs=3" ""] in "" on ["n1" "n2"] with map[k:v]`,
		`spawn 1 of ["./b" "` + long + `"] in "/w" on [] with map[k:v]`,
	}
	if !slices.Equal(b.calls, want) {
		t.Errorf("calls %q, want %q", b.calls, want)
	}
}

func TestServeBoundsASpawn(t *testing.T) {
	endless := strings.Repeat("mcmd=spawn\ntotspawns=2\nendcmd\n", spawnMax)
	if err := Serve(&script{Reader: strings.NewReader(endless)}, testJob, newRecorder()); !strings.Contains(fmt.Sprint(err), "over the limit") {
		t.Error(err)
	}
}

func TestServeNamesWhatItCannotServe(t *testing.T) {
	for name, cause := range map[string]string{"job": `unknown request "cmd=dance"`, "my job": "must be one word"} {
		err := Serve(&script{Reader: strings.NewReader("cmd=dance\n")}, Job{Name: name}, newRecorder())
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("error %v, want %q", err, cause)
		}
	}
}

func TestClientCarriesAnyBytes(t *testing.T) {
	ours, theirs := net.Pipe()
	served := make(chan error)
	go func() { served <- Serve(theirs, testJob, newRecorder()) }()
	c, err := NewClient(ours)
	if err != nil {
		t.Fatal(err)
	}
	const key, value = "a key", "{\"a b\":\"c==\"};%41\n\xff"
	if err := errors.Join(c.Put(key, value), c.Barrier()); err != nil {
		t.Fatal(err)
	}
	if got, err := c.Get(key); got != value || err != nil {
		t.Errorf("Get = %q, %v", got, err)
	}
	if _, err := c.Get("absent"); err == nil || !strings.Contains(err.Error(), "key_not_found") {
		t.Errorf("an absent key gave %v", err)
	}
	if err := c.Put(key, strings.Repeat("secret", 200)); err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("a long value gave %v", err)
	}
	if err := errors.Join(ours.Close(), <-served); err != nil {
		t.Error(err)
	}
}

const hydraGreeting = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n" +
	"cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024\ncmd=my_kvsname kvsname=kvs_1\n"

func TestClientLeavesTheRestUnread(t *testing.T) {
	peer := &script{Reader: strings.NewReader(hydraGreeting + "cmd=get_result rc=0 value=v found=TRUE\nrest")}
	c, err := NewClient(peer)
	if err != nil {
		t.Fatal(err)
	}
	value, err := c.Get("k")
	if rest, _ := io.ReadAll(peer); value != "v" || err != nil || string(rest) != "rest" {
		t.Errorf("Get = %q, %v, leaving %q", value, err, rest)
	}
}

func TestMapping(t *testing.T) {
	var cyclic, ragged []int
	for i := range 1000 {
		cyclic = append(cyclic, i%3)
		ragged = append(ragged, slices.Repeat([]int{i}, 1+i%2)...)
	}
	for want, nodes := range map[string][]int{
		"(vector,(0,1,4))":         {0, 0, 0, 0},
		"(vector,(0,2,2),(2,1,1))": {0, 0, 1, 1, 2},
		"(vector,(0,2,1),(0,2,1))": {0, 1, 0, 1},
		"(vector,(0,3,1))":         cyclic,
		"":                         ragged,
	} {
		if got := Mapping(nodes); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestMappingDecodesToItsLayout(t *testing.T) { rapid.Check(t, mappingDecodes) }

func FuzzMapping(f *testing.F) {
	f.Add(bytes.Repeat([]byte{0xc1, 0x97, 0x3e}, 200))
	f.Fuzz(rapid.MakeFuzz(mappingDecodes))
}

func mappingDecodes(t *rapid.T) {
	pattern := rapid.SliceOfN(rapid.IntRange(0, 3), 1, 20).Draw(t, "pattern")
	nodes := slices.Repeat(pattern, 500)[:rapid.IntRange(1, 500).Draw(t, "size")]
	var decoded []int
	for _, block := range strings.Split(Mapping(nodes), ",(")[1:] {
		var first, count, each int
		if _, err := fmt.Sscanf(block, "%d,%d,%d)", &first, &count, &each); err != nil {
			t.Fatal(err)
		}
		for i := range count * each {
			decoded = append(decoded, first+i/each)
		}
	}
	for rank, node := range nodes {
		if len(decoded) == 0 || decoded[rank%len(decoded)] != node {
			t.Fatalf("%q misplaces rank %d", Mapping(nodes), rank)
		}
	}
}

func FuzzServe(f *testing.F) {
	f.Add("cmd=init pmi_version=1\ncmd=put key=k value=a b\ncmd=get key=k\ncmd=barrier_in\ncmd=abort exitcode=1\n")
	f.Add("mcmd=spawn\nexecname=a\narg1=b\ninfo_key_0=host\ntotspawns=1\nspawnssofar=1\nendcmd\ncmd=finalize")
	f.Add("cmd=publish_name service=s port=p\ncmd=lookup_name service=s\ncmd=unpublish_name service=s\n")
	f.Fuzz(func(t *testing.T, input string) {
		peer := &script{Reader: strings.NewReader(input)}
		_ = Serve(peer, testJob, newRecorder())
		replies := slices.Collect(strings.Lines(peer.heard.String()))
		if len(replies) > strings.Count(input, "\n") {
			t.Errorf("more replies than requests: %q", replies)
		}
		for _, reply := range replies {
			if !strings.HasPrefix(reply, "cmd=") || len(reply) >= 1024 {
				t.Errorf("a reply that MPICH cannot read: %q", reply)
			}
		}
	})
}

func FuzzClient(f *testing.F) {
	f.Add(hydraGreeting + "cmd=get_result rc=0 value=%41\n")
	f.Fuzz(func(t *testing.T, input string) {
		if c, err := NewClient(&script{Reader: strings.NewReader(input)}); err == nil {
			value, err := c.Get("k")
			reply := message(append(strings.Split(input, "\n"), "")[3])
			if rc := reply.field("rc"); err == nil && (reply.field("cmd") != "get_result" || rc != "" && rc != "0" || len(value) > len(reply)) {
				t.Errorf("the value %q came from the reply %q", value, reply)
			}
			// Whatever the value, it would cross a server's parser as one field, and come back the same.
			sent := escape(input)
			if back, err := url.PathUnescape(message("cmd=put value=" + sent).field("value")); back != input {
				t.Errorf("sent as %q, it comes back as %q, %v", sent, back, err)
			}
		}
	})
}
