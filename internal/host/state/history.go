package state

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

// history outlives the jobs that it tells of. Package history defines what is in its files.
const history subfolder = "history"

// PutHistory writes a file of the history. A process gets one file for each subject.
func PutHistory(subject string, content any) (path string, err error) {
	return history.put(subject, content)
}

// ReadHistory passes on each of this user's files that is a T, with the time at which it was written. A writer replaces
// its file with one of another name, so the folder is listed again, for those that were written meanwhile.
func ReadHistory[T any](visit func(content T, wrote time.Time)) {
	seen := map[string]bool{}
	for range 3 {
		for _, path := range history.list("") {
			if seen[path] {
				continue
			}
			seen[path] = true
			var content T
			if wrote, ok := load(path, &content); ok {
				visit(content, wrote)
			}
		}
	}
}

// PruneHistory keeps only the newest keep files, once there are most. So few calls do more than list the folder.
// Callers that race choose the same files, and any may be abandoned at any point.
func PruneHistory(most, keep int) {
	root, err := Dir()
	if err != nil {
		return
	}
	dir, err := os.OpenFile(filepath.Join(root, string(history)), os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	if len(names) < most {
		return
	}
	var files []os.FileInfo
	for _, name := range names {
		if info, err := os.Lstat(filepath.Join(dir.Name(), name)); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b os.FileInfo) int {
		return cmp.Or(b.ModTime().Compare(a.ModTime()), cmp.Compare(a.Name(), b.Name()))
	})
	for _, file := range files[min(keep, len(files)):] {
		os.Remove(filepath.Join(dir.Name(), file.Name()))
	}
}

// Self is this process.
func Self() Process { return self() }

// Alive reports whether p, which wrote a file at the given time, still runs, and whether that can be known here.
func (p Process) Alive(wrote time.Time) (alive, known bool) {
	if p.gone(wrote) {
		return false, true
	}
	return true, p.Local() && p.Namespace == self().Namespace
}
