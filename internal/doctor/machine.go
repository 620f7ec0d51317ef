package doctor

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/wire/proto"
)

// stateTime is how long the state folder's file server may take.
const stateTime = 5 * time.Second

func (f *facts) examineMachine(perNode string, leads bool) {
	var err error
	f.PerNode, err = launch.PerNode(perNode, os.Environ())
	f.PerNodeError = errorText(err)

	f.StateFolder, _ = state.Dir()
	seesJob, err := examineStateFolder()
	f.StateShared, f.StateError = leads || seesJob, errorText(err)

	f.CPUs, f.Memory, f.OOMGroup = host.CPUs(), host.Memory(), host.OOMGroup()
	gpus, _ := host.VisibleGPUs(os.Environ())
	f.GPUs = []GPU{}
	for _, gpu := range gpus {
		f.GPUs = append(f.GPUs, GPU{gpu.Address, gpu.Node})
	}
	adapters, _ := os.ReadDir("/sys/class/infiniband")
	f.RDMA = len(adapters) > 0

	f.SharedMemory = freeBytes("/dev/shm")
	f.OpenFiles = finite(limit(unix.RLIMIT_NOFILE).Max) // muster raises its own to that
	f.LockedMemory = finite(limit(unix.RLIMIT_MEMLOCK).Cur)
	f.AddressSpace = finite(limit(unix.RLIMIT_AS).Cur)
	f.Ptrace = examinePtrace()
}

// examineStateFolder looks for the record that the leader has left of this job, and for a key that can be used.
func examineStateFolder() (seesJob bool, _ error) {
	type answer struct {
		seesJob bool
		err     error
	}
	answered := make(chan answer, 1)
	go func() {
		_, err := state.Key()
		ours := func(r state.Record) bool { return r.Job == os.Getenv(proto.EnvJob) }
		answered <- answer{slices.ContainsFunc(state.Records(), ours), err}
	}()
	select {
	case a := <-answered:
		return a.seesJob, a.err
	case <-time.After(stateTime):
		return false, fmt.Errorf("its file server has not answered in %s", stateTime)
	}
}

// freeBytes is 0 for a folder that cannot be written.
func freeBytes(dir string) int64 {
	var fs unix.Statfs_t
	switch {
	case unix.Access(dir, unix.W_OK) != nil || unix.Statfs(dir, &fs) != nil:
		return 0
	case fs.Blocks == 0: // a tmpfs without a size
		return unlimited
	}
	return int64(fs.Bavail) * int64(fs.Bsize) //nolint:unconvert // its type differs by system
}

func limit(resource int) unix.Rlimit {
	l := unix.Rlimit{Cur: math.MaxInt64, Max: math.MaxInt64}
	_ = unix.Getrlimit(resource, &l)
	return l
}

func finite(limit uint64) int64 {
	if limit >= math.MaxInt64 {
		return unlimited
	}
	return int64(limit)
}

// examinePtrace tries it, since Yama, seccomp, capabilities and security modules all have a say.
func examinePtrace() Ptrace {
	runtime.LockOSThread() // the tracer is a thread
	defer runtime.UnlockOSThread()
	child := exec.Command("/bin/sh", "-c", ":")
	child.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
	if child.Start() != nil {
		return ptraceNone
	}
	child.Process.Kill()
	child.Wait()
	// Opening a process's memory takes the same right as attaching to it, and does not disturb it.
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", os.Getppid()))
	if err != nil {
		return ptraceDescendants
	}
	memory.Close()
	return ptraceAll
}
