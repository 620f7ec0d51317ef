package state

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	// Inside bind, a socket's file exists a moment before the socket answers for it.
	bindTime = time.Second
	// A temporary file, or one that a crash cut short, does not say whose it is.
	writeTime = time.Hour
)

// Sweep removes the records, announcements and sockets that this host's dead processes left. It is safe beside any
// number of jobs that are starting, running or sweeping, and may be abandoned at any point.
func Sweep() {
	deadSockets := make(map[string]bool)
	for _, s := range []subfolder{records, announcements} {
		for _, path := range s.list("." + tag(self().Host) + ".") {
			var file struct {
				Version int
				Writer  Process
				Socket  string
			}
			wrote, ok := load(path, &file)
			switch {
			case file.Version > version:
			case ok && file.Writer.gone(wrote):
				deadSockets[file.Socket] = true
				os.Remove(path)
			case !ok && olderThan(path, writeTime):
				os.Remove(path)
			}
		}
	}
	for _, path := range allSockets() {
		if (deadSockets[path] || olderThan(path, bindTime)) && unbound(path) {
			os.RemoveAll(strings.TrimSuffix(path, ".sock") + ".d") // the agent's scratch folder
			os.Remove(path)
			sweepMPIFolders(path)
		}
	}
}

// sweepMPIFolders removes those of a dead socket's job, unless that has another agent here.
func sweepMPIFolders(socket string) {
	if slices.ContainsFunc(allSockets(), func(other string) bool { return jobOf(other) == jobOf(socket) }) {
		return
	}
	folders, _ := filepath.Glob(filepath.Join(filepath.Dir(socket), jobOf(socket)+mpiInfix+"*"))
	for _, folder := range folders {
		os.RemoveAll(folder)
	}
}

func olderThan(path string, age time.Duration) bool {
	info, err := os.Lstat(path)
	return err == nil && time.Since(info.ModTime()) > age
}
