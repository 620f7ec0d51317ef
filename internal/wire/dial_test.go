package wire

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"
)

func TestOnlyTheSecretOfTheRoleAdmits(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	admitted := make(chan Role, 4)
	go Accept(l, func(role Role) ([]byte, error) { return []byte(role), nil }, func(conn *Conn, role Role) {
		conn.Close()
		admitted <- role
	})
	addrs := []string{l.Addr().String()}
	if _, err := Dial(t.Context(), addrs, []byte(AsUser), AsAgent); !errors.Is(err, ErrWrongSecret) {
		t.Errorf("a leader with another secret: %v", err)
	}

	// A caller that does not mind the leader's key is still refused for its own.
	config, _ := tlsConfig([]byte("wrong"))
	config.VerifyConnection, config.ServerName = nil, string(AsAgent)
	if conn, err := tls.Dial("tcp", addrs[0], config); err == nil {
		defer conn.Close()
		if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, io.EOF) {
			t.Errorf("a caller with another secret read %v", err)
		}
	}

	conn, err := Dial(t.Context(), addrs, []byte(AsUser), AsUser)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if role := <-admitted; role != AsUser {
		t.Errorf("admitted as %s", role)
	}
	if exchange := conn.stream.(*tls.Conn).ConnectionState().CurveID; exchange != tls.SecP256r1MLKEM768 {
		t.Errorf("the keys were exchanged by %v", exchange)
	}
}
