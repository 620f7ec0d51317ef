package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// callWithWrongSecret greets the leader with a key of its own. muster's own client would not do: it hangs up on a
// leader with another secret, so the leader's check would never be put to the test.
func callWithWrongSecret(addr string) string {
	public, private, _ := ed25519.GenerateKey(nil)
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	if err != nil {
		panic(err)
	}
	deadline := time.Now().Add(2 * time.Second)
	secure, err := tls.DialWithDialer(&net.Dialer{Deadline: deadline}, "tcp", addr, &tls.Config{
		ServerName: string(wire.AsUser), InsecureSkipVerify: true,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
	})
	if err == nil {
		secure.SetDeadline(deadline)
		conn := wire.NewConn(secure)
		conn.Send(wire.Frame{Message: proto.Hello{Version: wire.Version, Rank: job.Nobody}, Call: 1})
		var f wire.Frame
		if f, err = conn.Receive(); err == nil {
			return fmt.Sprintf("admitted: %+v", f.Message)
		}
	}
	if strings.Contains(err.Error(), "remote error: tls:") {
		return fmt.Sprint("refused: ", err)
	}
	return fmt.Sprint("unanswered: ", err)
}
