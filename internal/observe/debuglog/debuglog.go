// Package debuglog is muster's own log, which MUSTER_LOG turns on. Whoever writes to it keeps out the secret,
// variables, and all that tasks and ranks have written.
package debuglog

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"
)

const (
	variable = "MUSTER_LOG"
	// backlog lines may wait for a slow reader. Further ones are dropped, as the loops that log must never block.
	backlog = 1 << 16
)

// New returns a logger whose lines go to print, and a function that waits a little for those that are left.
func New(print func(lines ...string)) (log *slog.Logger, flush func(), err error) {
	if level := os.Getenv(variable); level == "" {
		return slog.New(slog.DiscardHandler), func() {}, nil
	} else if !strings.EqualFold(level, "debug") {
		return nil, nil, fmt.Errorf("%s=%s: give debug, or leave it empty", variable, level)
	}
	lines := make(queue, backlog)
	go func() {
		for line := range lines {
			print(line)
		}
	}()
	flush = func() {
		for deadline := time.Now().Add(time.Second); len(lines) > 0 && time.Now().Before(deadline); {
			time.Sleep(time.Millisecond)
		}
	}
	return slog.New(slog.NewTextHandler(lines, &slog.HandlerOptions{Level: slog.LevelDebug})), flush, nil
}

type queue chan string

func (q queue) Write(line []byte) (int, error) {
	select {
	case q <- strings.TrimSuffix(string(line), "\n"):
	default:
	}
	return len(line), nil
}
