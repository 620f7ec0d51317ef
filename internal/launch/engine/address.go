package engine

import (
	"fmt"
	"net"
	"strconv"
	"strings"
)

// CheckAddress says what is wrong with a HOST:PORT that agents are to dial. It resolves nothing.
func CheckAddress(hostport string) error {
	host, port, err := net.SplitHostPort(hostport)
	if err != nil {
		return misspelled(hostport)
	}
	if !isPort(port) {
		return fmt.Errorf("address %q: the port is not a number from 1 to 65535", hostport)
	}
	if strings.Contains(host, "@") {
		return fmt.Errorf("address %q: a name may not contain '@'", hostport)
	}
	if err := checkName(host); err != nil {
		return fmt.Errorf("address %q: %w", hostport, err)
	}
	return nil
}

func misspelled(text string) error {
	const needsBrackets = "address %q: an IPv6 address needs brackets and a port: write [%s]:%s"
	if colon := strings.LastIndexByte(text, ':'); colon >= 0 && isPort(text[colon+1:]) {
		if host, ok := ipv6Host(text[:colon]); ok {
			return fmt.Errorf(needsBrackets, text, host, text[colon+1:])
		}
	}
	if host, ok := ipv6Host(text); ok {
		return fmt.Errorf(needsBrackets, text, host, "PORT")
	}
	return fmt.Errorf("address %q is not HOST:PORT", text)
}

func isPort(text string) bool {
	port, err := strconv.ParseUint(text, 10, 16)
	return err == nil && port > 0
}
