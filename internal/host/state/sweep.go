package state

import (
	"io/fs"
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

// Sweep removes the records, announcements, sockets and folders that this host's dead processes left. It is safe
// beside any number of jobs that are starting, running or sweeping, and may be abandoned at any point.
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
			os.Remove(path)
		}
	}
	for _, dir := range socketDirs() {
		sweepFolders(dir)
	}
}

// sweepFolders removes scratch folders whose socket is gone, and MPI folders whose job has no socket left. It need not
// have been a sweep that removed the socket: an agent or keeper can be killed halfway through its own cleanup.
func sweepFolders(dir string) {
	folders, _ := os.ReadDir(dir)
	if !slices.ContainsFunc(folders, fs.DirEntry.IsDir) {
		return
	}
	// A socket is older than its folders, so a later listing cannot miss it.
	later, err := os.ReadDir(dir)
	if err != nil {
		return
	}
	scratch, jobs := map[string]bool{}, map[string]bool{}
	for _, entry := range later {
		if entry.Type() == fs.ModeSocket {
			scratch[ScratchFolder(entry.Name())], jobs[jobOf(entry.Name())] = true, true
		}
	}
	for _, folder := range folders {
		name := folder.Name()
		if strings.HasSuffix(name, scratchSuffix) && !scratch[name] || strings.Contains(name, mpiInfix) && !jobs[jobOf(name)] {
			os.RemoveAll(filepath.Join(dir, name))
		}
	}
}

func olderThan(path string, age time.Duration) bool {
	info, err := os.Lstat(path)
	return err == nil && time.Since(info.ModTime()) > age
}
