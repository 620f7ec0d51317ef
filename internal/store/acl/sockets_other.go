//go:build !linux

package acl

import (
	"errors"
	"net/netip"
)

type socketTable struct{}

func (*socketTable) find(_, _ netip.AddrPort) (socket, error) {
	return socket{}, errors.New("finding a socket's owner needs Linux")
}

func (*socketTable) close() {}
