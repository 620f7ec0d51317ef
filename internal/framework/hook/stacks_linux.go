package hook

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	dumpSignal = syscall.Signal(60) // as in sitecustomize.py
	dumpTime   = 3 * time.Second
	// dumpPause ends a dump, which has no mark at its end.
	dumpPause = 100 * time.Millisecond
)

// Dump has faulthandler write the stacks of a process, in the thread that is given. It needs neither the GIL nor the
// right to trace. It returns nothing if the process is not hooked. Calls for one process must take turns.
func Dump(pid, thread int) string {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasSuffix(target, fmt.Sprintf("/%s/stacks.%d (deleted)", folderName, pid)) {
			return dumpTo(path, pid, thread)
		}
	}
	return ""
}

func dumpTo(path string, pid, thread int) string {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_TRUNC, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	if syscall.Tgkill(pid, thread, dumpSignal) != nil {
		return ""
	}
	var dump []byte
	for until := time.Now().Add(dumpTime); time.Now().Before(until) && len(dump) < 1<<20; time.Sleep(dumpPause / 10) {
		if more, _ := io.ReadAll(file); len(more) > 0 {
			dump, until = append(dump, more...), time.Now().Add(dumpPause)
		}
	}
	return string(dump)
}
