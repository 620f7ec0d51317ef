package framework

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/store/c10d"
)

// The keys of job.Spec.Settings that concern torch.
const (
	TorchStore      = "torch.store"       // "rank0" if that rank hosts the store, and not the leader
	TorchPort       = "torch.port"        // of the store; if the key is absent, MASTER_PORT
	TorchRunID      = "torch.run-id"      // else the job's id
	TorchRole       = "torch.role"        // else the role's name
	TorchLocalMacro = "torch.local-macro" // a text in the ranks' arguments that stands for the local rank
)

const torchPort = "torch"

var torch = framework{
	name: "torch", unasked: true,
	prepare: prepareTorch, serve: (*Services).serveTorch, command: Rank.torchCommand, lastError: Rank.recordedError,
	rootPort: func(spec job.Spec) string {
		if spec.Settings[TorchStore] == "rank0" {
			return torchPort
		}
		return ""
	},
}

// prepareTorch takes the user's choice of a port. Scripts often say --leader $MASTER_ADDR:$MASTER_PORT, and that port
// is then the leader's.
func prepareTorch(spec *job.Spec, env []string, nested bool) error {
	if spec.Settings[TorchStore] == "" && slices.ContainsFunc(env, asksForTLS) {
		spec.Settings[TorchStore] = "rank0"
	}
	spec.FixedRankZero = spec.Settings[TorchStore] == "rank0"
	text := environ.Get(env, "MASTER_PORT")
	_, chosen := spec.Settings[TorchPort]
	if chosen || nested || text == "" || spec.Nodes > 1 && strings.HasSuffix(spec.Leader, ":"+text) {
		return nil
	}
	if _, err := strconv.ParseUint(text, 10, 16); err != nil {
		return fmt.Errorf("MASTER_PORT=%s is not a port", text)
	}
	spec.Settings[TorchPort] = text
	return nil
}

// asksForTLS reports whether a KEY=VALUE makes the clients of torch's store speak TLS, which muster's store does not.
func asksForTLS(variable string) bool {
	key, text, _ := strings.Cut(variable, "=")
	return strings.HasPrefix(key, "TORCH_TCPSTORE_TLS_") && text != "" && variable != "TORCH_TCPSTORE_TLS_REQUIRE=0"
}

func (s *Services) serveTorch() (err error) {
	spec := s.site.Spec
	want, _ := strconv.Atoi(spec.Settings[TorchPort])
	if s.site.Role.Name != spec.Gang().Name { // only one store can have it
		want = 0
	}
	defer func() {
		if err != nil && want != 0 {
			err = fmt.Errorf("MASTER_PORT=%d: %w; unset it, and a free port is taken", want, err)
		}
	}()
	if spec.Settings[TorchStore] == "rank0" {
		s.Obstacle = "rank 0 hosts torch's store"
		return s.hold(torchPort, want)
	}
	l, err := s.listen(torchPort, want)
	if err != nil {
		return err
	}
	options := c10d.Options{Report: func(err error) { s.site.Notice(err.Error()) }}
	if s.site.Role.Kind == job.Workers {
		options.Rounds = s.site.Plan.Size
	}
	server := c10d.Serve(l, options)
	s.closers = append(s.closers, server.Close)
	s.Store = &Store{
		Name: "torch's store", Port: s.Ports[torchPort], Waits: server.Waits, Requests: server.Requests,
		interrupt: server.Interrupt, reset: server.Reset,
		Library: "/libtorch", Hint: "the ranks have loaded torch and are asleep, but none has called its store; " +
			"a script that sets MASTER_PORT or a tcp:// address itself needs --torch-store rank0",
	}
	return nil
}

func (r Rank) torchCommand(program job.Command) job.Command {
	program.Env = r.torchEnv(program.Env)
	if macro := r.Spec.Settings[TorchLocalMacro]; macro != "" {
		program.Args = slices.Clone(program.Args)
		for i, arg := range program.Args {
			program.Args[i] = strings.ReplaceAll(arg, macro, strconv.Itoa(r.Local()))
		}
	}
	return program
}

// torchEnv sets torchrun's variables, which most other frameworks read too.
func (r Rank) torchEnv(env []string) []string {
	agentStore, master := "True", r.Leader
	if r.Spec.Settings[TorchStore] == "rank0" {
		agentStore, master = "False", r.Root
	}
	env = environ.With(env,
		number("RANK", r.Rank), number("WORLD_SIZE", r.Size),
		number("LOCAL_RANK", r.Local()), number("LOCAL_WORLD_SIZE", r.LocalSize),
		number("GROUP_RANK", r.HostRank), number("GROUP_WORLD_SIZE", r.Hosts),
		"ROLE_NAME="+cmp.Or(r.Spec.Settings[TorchRole], r.Role), number("ROLE_RANK", r.Rank), number("ROLE_WORLD_SIZE", r.Size),
		"MASTER_ADDR="+master, number("MASTER_PORT", r.Ports[torchPort]),
		"TORCHELASTIC_RUN_ID="+cmp.Or(r.Spec.Settings[TorchRunID], r.Job),
		number("TORCHELASTIC_RESTART_COUNT", r.Attempt), number("TORCHELASTIC_MAX_RESTARTS", r.Gang.MaxRestarts),
		"TORCHELASTIC_USE_AGENT_STORE="+agentStore,
		"TORCHELASTIC_ERROR_FILE="+r.errorFile(),
		"TORCHELASTIC_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT",
	)
	env = environ.WithDefaults(env, "TORCH_NCCL_ASYNC_ERROR_HANDLING=1")
	// Left alone, gloo offers its peers whatever the host's name resolves to, which is often a loopback address.
	if r.Hosts > 1 {
		if name := interfaceOf(r.Addr); name != "" {
			env = environ.WithDefaults(env, "GLOO_SOCKET_IFNAME="+name)
		}
	}
	return env
}

// interfaceOf names the network interface that has an address, if one does.
func interfaceOf(addr string) string {
	interfaces, _ := net.Interfaces()
	for _, candidate := range interfaces {
		addrs, _ := candidate.Addrs()
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr().String() == addr {
				return candidate.Name
			}
		}
	}
	return ""
}

func (r Rank) errorFile() string {
	return filepath.Join(r.Scratch, "rank-"+strconv.Itoa(r.Rank)+".error.json")
}

// recordedError returns the traceback that torch's @record wrote for this rank, and when it did.
func (r Rank) recordedError() (traceback string, at time.Time) {
	f, err := os.OpenFile(r.errorFile(), os.O_RDONLY|syscall.O_NONBLOCK, 0) // it may be a named pipe
	if err != nil {
		return "", at
	}
	defer f.Close()
	var record struct {
		Message struct {
			ExtraInfo struct {
				Traceback string `json:"py_callstack"`
			}
		}
	}
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() || json.NewDecoder(io.LimitReader(f, 1<<20)).Decode(&record) != nil {
		return "", at
	}
	return record.Message.ExtraInfo.Traceback, info.ModTime() // the time inside has only whole seconds
}
