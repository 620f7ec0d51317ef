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
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/host/environ"
	"github.com/muster/muster/internal/store/c10d"
)

// TorchPort names the port of torch's store.
const TorchPort = "torch"

func (s *Services) serveTorch() (err error) {
	spec := s.site.Spec
	defer func() {
		if err != nil && spec.MasterPort != 0 {
			err = fmt.Errorf("MASTER_PORT=%d: %w; unset it, and a free port is taken", spec.MasterPort, err)
		}
	}()
	if spec.TorchStoreRank {
		return s.hold(TorchPort, spec.MasterPort)
	}
	l, err := s.listen(TorchPort, spec.MasterPort)
	if err != nil {
		return err
	}
	options := c10d.Options{Report: func(err error) { s.site.Notice(err.Error()) }}
	if spec.Mode.Pool() {
		options.Rounds = s.site.Plan.Size
	}
	s.Torch = c10d.Serve(l, options)
	s.closers = append(s.closers, s.Torch.Close)
	return nil
}

// torchEnv sets torchrun's variables, which most other frameworks read too.
func (r Rank) torchEnv(env []string) []string {
	agentStore := "True"
	if r.Spec.TorchStoreRank {
		agentStore = "False"
	}
	env = environ.With(env,
		number("RANK", r.Rank), number("WORLD_SIZE", r.Size),
		number("LOCAL_RANK", r.Local()), number("LOCAL_WORLD_SIZE", r.LocalSize),
		number("GROUP_RANK", r.MachineRank), number("GROUP_WORLD_SIZE", r.Machines),
		"ROLE_NAME=default", number("ROLE_RANK", r.Rank), number("ROLE_WORLD_SIZE", r.Size),
		"MASTER_ADDR="+r.Leader, number("MASTER_PORT", r.Ports[TorchPort]),
		"TORCHELASTIC_RUN_ID="+r.Job,
		number("TORCHELASTIC_RESTART_COUNT", r.Number), number("TORCHELASTIC_MAX_RESTARTS", r.Spec.MaxRestarts),
		"TORCHELASTIC_USE_AGENT_STORE="+agentStore,
		"TORCHELASTIC_ERROR_FILE="+r.errorFile(),
		"TORCHELASTIC_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT",
	)
	if t := r.Spec.Torchrun; t != nil {
		env = environ.With(env, "ROLE_NAME="+t.Role, "TORCHELASTIC_RUN_ID="+cmp.Or(t.RunID, r.Job))
	}
	env = environ.WithDefaults(env, "TORCH_NCCL_ASYNC_ERROR_HANDLING=1")
	// Left alone, gloo offers its peers whatever the host's name resolves to, which is often a loopback address.
	if r.Machines > 1 {
		if name := interfaceOf(r.Addr); name != "" {
			env = environ.WithDefaults(env, "GLOO_SOCKET_IFNAME="+name)
		}
	}
	return env
}

// torchrunArgs fills in the one macro that torchrun has.
func (r Rank) torchrunArgs(args []string) []string {
	filled := make([]string, len(args))
	for i, arg := range args {
		filled[i] = strings.ReplaceAll(arg, "${local_rank}", strconv.Itoa(r.Local()))
	}
	return filled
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

// RecordedError returns the traceback that torch's @record wrote for this rank, and when it did.
func (r Rank) RecordedError() (traceback string, at time.Time) {
	f, err := os.OpenFile(r.errorFile(), os.O_RDONLY|syscall.O_NONBLOCK, 0) // a named pipe would hold up the agent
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
