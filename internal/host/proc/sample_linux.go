package proc

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// SpinningIn tells a thread that polls inside one of the named libraries from one that computes: both use a whole
// CPU. It pauses the thread a few times, for some microseconds each, as a debugger would, and returns the library
// if the thread was in one every time. It returns nothing if the system forbids that.
func SpinningIn(tid int, libraries []string) (found string) {
	code := readCode(tid)
	if !slices.ContainsFunc(code, func(m mapping) bool { return m.among(libraries) }) {
		return "" // and the thread is left alone
	}
	const samples = 12
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good: the end of a tracing thread lets its tracee go, whatever went wrong
		for range samples {
			m, ok := caller(code, sample(tid))
			if !ok || !m.among(libraries) {
				found = ""
				return
			}
			found, _, _ = strings.Cut(m.name, ".so")
			time.Sleep(2 * time.Millisecond)
		}
	}()
	<-done
	return found
}

type mapping struct {
	start, end uint64
	name       string
}

func (m mapping) among(prefixes []string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(m.name, prefix) })
}

func readCode(pid int) []mapping {
	maps, _ := os.ReadFile(file(pid, "maps"))
	return parseCode(string(maps))
}

func parseCode(maps string) (code []mapping) {
	for line := range strings.Lines(maps) {
		if fields := strings.Fields(line); len(fields) >= 5 && strings.Contains(fields[1], "x") {
			m := mapping{name: filepath.Base(strings.Join(fields[5:], " "))}
			fmt.Sscanf(fields[0], "%x-%x", &m.start, &m.end)
			code = append(code, m)
		}
	}
	return code
}

// caller returns the code that the first of the addresses points into, passing over the C library, through which a
// polling loop yields, locks and reads the clock.
func caller(code []mapping, addresses []uint64) (mapping, bool) {
	system := []string{"libc.", "libc-", "libpthread", "librt", "ld-", "[vdso]"}
	for _, address := range addresses {
		if i := slices.IndexFunc(code, func(m mapping) bool { return m.start <= address && address < m.end }); i >= 0 && !code[i].among(system) {
			return code[i], true
		}
	}
	return mapping{}, false
}

// sample returns a thread's program counter, and then the words that may be return addresses, innermost first.
func sample(tid int) (addresses []uint64) {
	if unix.PtraceSeize(tid) != nil || unix.PtraceInterrupt(tid) != nil {
		return nil
	}
	var status unix.WaitStatus
	for giveUp := time.Now().Add(time.Second); ; time.Sleep(100 * time.Microsecond) {
		got, err := unix.Wait4(tid, &status, unix.WALL|unix.WNOHANG, nil)
		if got == tid && status.Stopped() {
			break
		}
		if got == tid || err != nil || time.Now().After(giveUp) {
			return nil
		}
	}
	pending := uintptr(0) // a signal that stopped it before we did must still be delivered
	if status>>16 == 0 {
		pending = uintptr(status.StopSignal())
	}
	defer syscall.Syscall6(syscall.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, pending, 0, 0)

	var registers [34]uint64
	vector := unix.Iovec{Base: (*byte)(unsafe.Pointer(&registers))}
	vector.SetLen(int(unsafe.Sizeof(registers)))
	const generalRegisters = 1
	if _, _, errno := syscall.Syscall6(syscall.SYS_PTRACE, unix.PTRACE_GETREGSET, uintptr(tid), generalRegisters, uintptr(unsafe.Pointer(&vector)), 0, 0); errno != 0 {
		return nil
	}
	addresses, top := []uint64{registers[16]}, registers[19] // in the order of the kernel's user_regs_struct
	if runtime.GOARCH == "arm64" {
		addresses, top = []uint64{registers[32], registers[30]}, registers[31]
	}
	stack := make([]byte, 256)
	n, _ := unix.PtracePeekData(tid, uintptr(top), stack)
	for ; n >= 8; n, stack = n-8, stack[8:] {
		addresses = append(addresses, binary.LittleEndian.Uint64(stack))
	}
	return addresses
}
