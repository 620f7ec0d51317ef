package proc

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// wakeInterval is the longest that a keeper stays stopped. Waiting for the event would cost a thread at start-up.
const wakeInterval = 500 * time.Millisecond

// keepAwake continues a keeper that somebody has stopped: it would tell of no exit and pass on no signal, so the job
// could never end. Its children stay as they are, so a scheduler that suspends all of a job's processes loses nothing.
func keepAwake(pid int) (stop func()) {
	ticker, done := time.NewTicker(wakeInterval), make(chan struct{})
	go func() {
		for {
			select {
			case <-done:
				return
			case <-ticker.C:
			}
			var info unix.Siginfo
			if unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WNOHANG|unix.WNOWAIT, nil) == nil && info.Signo != 0 {
				syscall.Kill(pid, syscall.SIGCONT)
			}
		}
	}()
	return func() { close(done) }
}
