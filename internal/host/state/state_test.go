package state

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// isolate gives the test a state folder and two socket roots of its own.
func isolate(t *testing.T) string {
	dir, roots := must(os.MkdirTemp("/tmp", "state")), socketRoots
	t.Setenv("MUSTER_DIR", filepath.Join(dir, "state"))
	socketRoots = []string{dir, must(os.MkdirTemp(dir, ""))}
	t.Cleanup(func() { socketRoots = roots; os.RemoveAll(dir) })
	return must(Dir())
}

func TestRacersGetOneKey(t *testing.T) {
	dir := isolate(t)
	keys := make([]string, 20)
	var racers sync.WaitGroup
	for i := range keys {
		racers.Go(func() { keys[i] = string(must(Key())) })
	}
	racers.Wait()
	keys = slices.Compact(keys)
	if len(keys) != 1 || len(keys[0]) != 64 || len(must(os.ReadDir(dir))) != 1 {
		t.Errorf("got %q and the files %v", keys, must(os.ReadDir(dir)))
	}
	check(os.WriteFile(dir+"/key", nil, 0))
	if _, err := Key(); err == nil {
		t.Error("an empty key was taken")
	}
	check(os.Chmod(dir+"/key", 0o640))
	if _, err := Key(); err == nil || !strings.Contains(err.Error(), "other users") {
		t.Errorf("a readable key gave %v", err)
	}
}

func TestOnlyOurDeadAreSwept(t *testing.T) {
	if self().Start == "" {
		t.Skip("needs Linux's /proc")
	}
	for name, c := range map[string]struct {
		change       func(*Record)
		old          bool
		listed, kept bool
	}{
		"live":              {func(*Record) {}, true, true, true},
		"ended":             {func(r *Record) { r.Writer.PID = 1 << 30 }, false, false, false},
		"pid reused":        {func(r *Record) { r.Writer.Start = "1" }, false, false, false},
		"before a reboot":   {func(r *Record) { r.Writer.Boot = "b" }, true, false, false},
		"a namesake's":      {func(r *Record) { r.Writer.Boot = "b" }, false, true, true},
		"another host":      {func(r *Record) { r.Writer.Host, r.Writer.PID = "far", 1<<30 }, true, true, true},
		"another container": {func(r *Record) { r.Writer.Namespace, r.Writer.PID = "n", 1<<30 }, true, true, true},
		"newer":             {func(r *Record) { r.Version, r.Writer.PID = 2, 1<<30 }, true, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			isolate(t)
			path := must(Publish(Record{Job: "j"}))
			r := Records()[0]
			c.change(&r)
			check(os.WriteFile(path, must(json.Marshal(r)), 0))
			check(os.WriteFile(filepath.Dir(path)+"/corrupt.json", []byte("{"), 0o600))
			if c.old {
				check(os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
			}
			listed := len(Records()) == 1
			Sweep()
			if listed != c.listed || exists(path) != c.kept {
				t.Errorf("listed %v, kept %v", listed, exists(path))
			}
		})
	}
}

func TestOnlyDeadSocketsAreSwept(t *testing.T) {
	if self().Start == "" {
		t.Skip("needs Linux")
	}
	isolate(t)
	bind := func(node int) (int, string) {
		fd, path := must(syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)), must(SocketPath("j", node))
		check(syscall.Bind(fd, &syscall.SockaddrUnix{Name: path}))
		return fd, path
	}
	starting, bound := bind(0)
	defer syscall.Close(starting)
	dead, _ := bind(1)
	syscall.Close(dead)
	live := must(net.Listen("unix", must(SocketPath("j", 2))))
	defer live.Close()
	for _, path := range LocalSockets() {
		check(os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
	}
	Sweep()
	if !slices.Equal(LocalSockets(), []string{bound, live.Addr().String()}) {
		t.Errorf("left %q", LocalSockets())
	}
}

func TestFoldersAreSweptOnceTheirSocketsAreGone(t *testing.T) {
	isolate(t)
	live, sibling, gone := must(SocketPath("j", 0)), must(SocketPath("j", 1)), must(SocketPath("k", 0))
	listener := must(net.Listen("unix", live))
	defer listener.Close()
	kept := map[string]bool{
		ScratchFolder(live): true, MPIFolder(sibling, 1): true,
		ScratchFolder(sibling): false, ScratchFolder(gone): false, MPIFolder(gone, 1): false,
	}
	for folder := range kept {
		check(os.MkdirAll(filepath.Join(folder, "inner"), 0o700))
	}
	Sweep()
	for folder, want := range kept {
		if exists(folder) != want {
			t.Errorf("%s: kept is %v", folder, !want)
		}
	}
}

func TestSocketFolderMustBePrivate(t *testing.T) {
	isolate(t)
	check(os.Symlink(t.TempDir(), socketDir(socketRoots[0])))
	dir := filepath.Dir(must(SocketPath("j", 0)))
	if dir != socketDir(socketRoots[1]) {
		t.Fatalf("chose %s", dir)
	}
	check(os.Chmod(dir, 0o755))
	if path, err := SocketPath("j", 0); err == nil {
		t.Errorf("chose %s", path)
	}
}
