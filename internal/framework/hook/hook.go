// Package hook puts a little Python into ranks that have never heard of muster, and reads what that shows of them.
//
// The hook is a sitecustomize module in a folder at the front of PYTHONPATH, so it passes through a shell script to the
// Python that this starts. There it takes itself off the path again: the program sees what it would without muster,
// and its own children are not hooked.
package hook

import (
	"embed"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/muster/muster/internal/host/environ"
)

//go:embed python/*.py python/parts/*.py
var source embed.FS

const folderName = "muster-hook"

// Folder holds the hook's source, and the files of the processes that have loaded it.
type Folder string

// In names the hook's folder within one that only this user can enter.
func In(scratch string) Folder { return Folder(filepath.Join(scratch, folderName)) }

// Write creates the folder, unless it exists.
func (f Folder) Write() error {
	if _, err := os.Stat(string(f)); err == nil {
		return nil
	}
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return err
	}
	python, _ := fs.Sub(source, "python")
	return os.CopyFS(string(f), python)
}

// Env returns the variables with which Python loads the hook.
func (f Folder) Env(env []string) []string {
	env = Without(env)
	if path := environ.Get(env, "PYTHONPATH"); path != "" {
		return environ.With(env, "PYTHONPATH="+string(f)+":"+path)
	}
	return environ.With(env, "PYTHONPATH="+string(f)+"/") // the slash tells the hook that there was no path
}

// Without removes the hook of a job that this one runs inside.
func Without(env []string) []string {
	path := environ.Get(env, "PYTHONPATH")
	if !strings.Contains(path, folderName) {
		return env
	}
	entries := slices.DeleteFunc(strings.Split(path, ":"), func(entry string) bool { return filepath.Base(entry) == folderName })
	if len(entries) == 0 {
		return environ.Without(env, "PYTHONPATH")
	}
	return environ.With(env, "PYTHONPATH="+strings.Join(entries, ":"))
}
