package collective

import (
	"fmt"
	"math/big"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/proc"
)

// identifyKernel names the running kernel, and the part of it in which abstract sockets of this user can be reached.
func identifyKernel() (kernel, namespace string, err error) {
	// Without /proc, all ranks look alike. They try shared memory, and use TCP where that fails.
	network, _ := os.Readlink("/proc/thread-self/ns/net")
	kernel = host.BootID()
	return kernel, fmt.Sprint(kernel, " ", network, " ", os.Geteuid()), nil
}

// allowedCPUs is the main thread's mask. If that cannot be read it is empty, and the rank never spins.
func allowedCPUs() *big.Int {
	const most = 8192 // that Linux can be built for
	mask, cpus := unix.NewCPUSet(most), new(big.Int)
	_ = unix.SchedGetaffinityDynamic(os.Getpid(), mask)
	for cpu := range most {
		if mask.IsSet(cpu) {
			cpus.SetBit(cpus, cpu, 1)
		}
	}
	return cpus
}

func checkSameUser(socket *net.UnixConn) error {
	uid, _, err := proc.Peer(socket)
	if err == nil && uid != os.Geteuid() {
		err = fmt.Errorf("it runs as another user (%d)", uid)
	}
	return err
}

func newEventDescriptor() (int, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return fd, os.NewSyscallError("eventfd", err)
}

// yieldCPU lets other processes run, which runtime.Gosched does not.
func yieldCPU() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
