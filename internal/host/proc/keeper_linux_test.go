package proc

import (
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/job"
)

func TestMain(m *testing.M) {
	if os.Args[0] == KeeperName {
		os.Exit(Keep())
	}
	m.Run()
}

func check[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func start(k *Keeper, id int, args ...string) {
	null := func() *os.File { return check(os.OpenFile(os.DevNull, os.O_RDWR, 0)) }
	k.Spawn(Process{ID: id, Command: job.Command{Args: args}}, null(), null(), null())
}

func follow(k *Keeper) <-chan any {
	reports := make(chan any, 16)
	go func() { defer close(reports); k.Follow(func(r any) { reports <- r }) }()
	return reports
}

func expect(t *testing.T, reports <-chan any, want any) {
	t.Helper()
	got := <-reports
	if started, ok := got.(Started); ok {
		got = Started{ID: started.ID, Failure: started.Failure}
	}
	if got != want {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

// hungScript takes a lease on a script, so that opening it or running it blocks, as on a hung mount, until the
// file is closed. blocked tells that somebody has tried.
func hungScript(t *testing.T) (lease *os.File, blocked <-chan os.Signal) {
	path := filepath.Join(t.TempDir(), "script")
	os.WriteFile(path, []byte("#!/bin/sh\nexec sleep 600\n"), 0o700)
	lease, tried := check(os.Open(path)), make(chan os.Signal, 1)
	signal.Notify(tried, syscall.SIGIO)
	t.Cleanup(func() { lease.Close() })
	if _, err := unix.FcntlInt(lease.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err != nil {
		t.Skip("no file leases here:", err)
	}
	return lease, tried
}

func TestAProgramOnAHungMountKeepsNoSignalFromOthers(t *testing.T) {
	script, blocked := hungScript(t)
	k := check(NewKeeper())
	reports := follow(k)
	start(k, 0, "sleep", "600")
	expect(t, reports, Started{ID: 0})
	start(k, 1, script.Name())
	<-blocked
	k.Signal(syscall.SIGTERM, 0)
	expect(t, reports, Ended{ID: 0, Signal: syscall.SIGTERM, Requested: true})
	k.Signal(syscall.SIGTERM)
	expect(t, reports, Ended{ID: 1, Signal: syscall.SIGTERM, Requested: true})
	k.Finish()
	expect(t, reports, Done{})
	expect(t, reports, nil)
}

func TestAProcessThatStartsLateGetsTheStopThatItMissed(t *testing.T) {
	script, blocked := hungScript(t)
	k := check(NewKeeper())
	reports := follow(k)
	start(k, 0, "sleep", "600")
	expect(t, reports, Started{ID: 0})
	start(k, 1, script.Name())
	<-blocked
	k.Signal(syscall.SIGSTOP)
	expect(t, reports, Paused{0, syscall.SIGSTOP})
	script.Close()
	expect(t, reports, Started{ID: 1})
	expect(t, reports, Paused{1, syscall.SIGSTOP})
	k.Finish()
	for range reports {
	}
}

func TestOrdersDoNotWaitForAStoppedKeeper(t *testing.T) {
	k := check(NewKeeper())
	syscall.Kill(k.pid, syscall.SIGSTOP)
	k.SetCleanupList([]string{filepath.Join(t.TempDir(), "absent")})
	for i := range 50_000 { // far more than the socket holds
		k.Signal(syscall.SIGUSR1, i)
	}
	start(k, 0, "sh", "-c", "exit 7")
	k.ClearCleanupList()
	reports := follow(k) // which wakes it
	expect(t, reports, Started{ID: 0})
	expect(t, reports, Ended{ID: 0, Code: 7})
	k.Finish()
	expect(t, reports, Done{})
}
