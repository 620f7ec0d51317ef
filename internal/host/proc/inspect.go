package proc

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

func file(pid int, name ...string) string {
	return filepath.Join("/proc", strconv.Itoa(pid), filepath.Join(name...))
}

// Executable returns the path of the program that a process runs, and its command line.
func Executable(pid int) (path string, args []string) {
	path, _ = os.Readlink(file(pid, "exe"))
	text, _ := os.ReadFile(file(pid, "cmdline"))
	return path, strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
}

// HasLoaded reports whether a file with this in its path is mapped into the process.
func HasLoaded(pid int, name string) bool {
	maps, _ := os.ReadFile(file(pid, "maps"))
	return bytes.Contains(maps, []byte(name))
}

// HasThread reports whether the process has a thread with one of these names.
func HasThread(pid int, names ...string) bool {
	paths, _ := filepath.Glob(file(pid, "task", "*", "comm"))
	return slices.ContainsFunc(paths, func(path string) bool {
		name, _ := os.ReadFile(path)
		return slices.Contains(names, strings.TrimSpace(string(name)))
	})
}

// Connections returns the local ports of the TCP connections to a port, by the inode that Sockets lists.
func Connections(remotePort int) map[string]int {
	ports := map[string]int{}
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, _ := os.ReadFile(name)
		for line := range strings.Lines(string(table)) {
			if fields := strings.Fields(line); len(fields) > 9 && strings.HasSuffix(fields[2], fmt.Sprintf(":%04X", remotePort)) {
				_, local, _ := strings.Cut(fields[1], ":")
				port, _ := strconv.ParseUint(local, 16, 16)
				ports[fields[9]] = int(port)
			}
		}
	}
	return ports
}

// Sockets lists the inodes of a process's sockets.
func Sockets(pid int) (inodes []string) {
	entries, _ := os.ReadDir(file(pid, "fd"))
	for _, entry := range entries {
		target, _ := os.Readlink(file(pid, "fd", entry.Name()))
		if inode, isSocket := strings.CutPrefix(target, "socket:["); isSocket {
			inodes = append(inodes, strings.TrimSuffix(inode, "]"))
		}
	}
	return inodes
}
