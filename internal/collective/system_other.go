//go:build !linux

package collective

import (
	"errors"
	"math/big"
	"net"
)

var errNeedsLinux = errors.New("collectives among several ranks need Linux")

func identifyKernel() (kernel, namespace string, err error) { return "", "", errNeedsLinux }

func allowedCPUs() *big.Int { return new(big.Int) }

func checkSameUser(*net.UnixConn) error { return errNeedsLinux }

func newEventDescriptor() (int, error) { return -1, errNeedsLinux }

func yieldCPU() {}
