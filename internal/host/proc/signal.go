package proc

import (
	"os"
	"os/signal"
	"syscall"
)

// Forwarded lists the signals that muster takes on behalf of a job. Under nohup, SIGHUP is not among them.
func Forwarded() []os.Signal {
	signals := []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2}
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	return signals
}
