// Package port takes TCP ports without a race: one is chosen by binding it, and is never let go before its use.
package port

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"syscall"

	"github.com/muster/muster/internal/job"
)

// Listen listens on host, or everywhere if that is empty. With want 0, it takes any port in the range.
func Listen(host string, want int, in job.PortRange) (l net.Listener, err error) {
	err = pick(want, in, func(port int) (err error) {
		config := net.ListenConfig{KeepAlive: -1} // the links that need it have heartbeats
		config.SetMultipathTCP(false)
		l, err = config.Listen(context.Background(), "tcp", net.JoinHostPort(host, strconv.Itoa(port)))
		return err
	})
	return l, err
}

// Of returns a listener's port.
func Of(l net.Listener) int { return l.Addr().(*net.TCPAddr).Port }

// Held is a port that is bound but not listening. The kernel gives it to nobody who asks for any port, while a
// framework that is told its number, and binds with SO_REUSEADDR, can still listen on it.
type Held struct {
	*os.File
	Port int
}

// Hold takes a port as Listen does.
func Hold(want int, in job.PortRange) (held Held, err error) {
	err = pick(want, in, func(port int) error {
		syscall.ForkLock.RLock()
		fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
		if err == nil {
			syscall.CloseOnExec(fd)
		}
		syscall.ForkLock.RUnlock()
		if err != nil {
			return err
		}
		// Binding with SO_REUSEADDR would share a port that another job holds. The user's own choice needs it,
		// as the last attempt's connections may linger there.
		if want != 0 {
			syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
		}
		var bound syscall.Sockaddr
		if err = syscall.Bind(fd, &syscall.SockaddrInet4{Port: port}); err == nil {
			bound, err = syscall.Getsockname(fd)
		}
		if err != nil {
			syscall.Close(fd)
			return fmt.Errorf("binding port %d: %w", port, err)
		}
		syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
		held = Held{os.NewFile(uintptr(fd), "held port"), bound.(*syscall.SockaddrInet4).Port}
		return nil
	})
	return held, err
}

func pick(want int, in job.PortRange, bind func(port int) error) error {
	if want != 0 || in == (job.PortRange{}) {
		return bind(want)
	}
	count := in.Last - in.First + 1
	start := rand.N(count) // so that jobs which start together do not all try the same ones
	for i := range count {
		if err := bind(in.First + (start+i)%count); !errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
	}
	return fmt.Errorf("every port of --port-range %d-%d is taken", in.First, in.Last)
}
