//go:build !linux

package proc

import (
	"errors"
	"os"
	"syscall"

	"github.com/muster/muster/internal/job"
)

var errNeedsLinux = errors.New("muster needs Linux to run processes")

type fork struct{}

func Keep() int                                   { return job.ExitInternal }
func AwaitExit(int) bool                          { return false }
func Peer(syscall.Conn) (uid, pid int, err error) { return 0, 0, errNeedsLinux }
func Pipe() (ours, theirs *os.File, err error)    { return nil, nil, errNeedsLinux }
func startKeeper(*os.File) (int, error)           { return 0, errNeedsLinux }
func awaitKeeper(int) (status syscall.WaitStatus) { return status }
func keepAwake(int) (stop func())                 { return func() {} }
func SpinningIn(int, []string) string             { return "" }
