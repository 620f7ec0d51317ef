// Package host reports the resources that this process may use: CPUs, GPUs, memory and addresses. It reads only
// the kernel's files, with no library, subprocess or traffic, as it runs at the start of every job.
package host

import (
	"io/fs"
	"os"
	"strings"
)

// root is the file system that the exported functions read.
func root() fs.FS { return os.DirFS("/") }

// read returns a small file's text, or "" if it cannot be read.
func read(fsys fs.FS, path string) string {
	data, _ := fs.ReadFile(fsys, path)
	return strings.TrimSpace(string(data))
}

// field returns the rest of the first line that begins with this name.
func field(text, name string) string {
	for line := range strings.Lines(text) {
		if value, ok := strings.CutPrefix(line, name); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// BootID names this run of the kernel. It is empty without /proc.
func BootID() string { return read(root(), "proc/sys/kernel/random/boot_id") }

// ID is equal for processes on one host. Containers and network namespaces that share a kernel count as
// hosts of their own, since they do not share a loopback address.
func ID() string {
	host, _ := os.Hostname()
	network, _ := os.Readlink("/proc/self/ns/net")
	return BootID() + " " + host + " " + network
}
