package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/store/acl"
)

// Role says which secret the caller of Dial holds. It travels as the TLS server name.
type Role string

const (
	AsAgent Role = "agent.muster" // the job's secret
	AsUser  Role = "user.muster"  // the user's key, from the state folder
)

const (
	// handshakeTime is long, since thousands of agents may call at once.
	handshakeTime = 20 * time.Second
	connectTime   = 10 * time.Second
	// headStart is each address's lead over the next.
	headStart = 250 * time.Millisecond
)

// A Dialer holds the key that is derived from a secret.
type Dialer struct{ config *tls.Config }

// NewDialer returns a dialer for a holder of the secret of this role.
func NewDialer(secret []byte, role Role) (Dialer, error) {
	config, err := tlsConfig(secret)
	if err != nil {
		return Dialer{}, err
	}
	config.ServerName = string(role)
	// Go's default pairs ML-KEM with X25519, which costs the leader three times what P-256 does.
	config.CurvePreferences = []tls.CurveID{tls.SecP256r1MLKEM768, tls.CurveP256}
	return Dialer{config}, nil
}

// Dial is for a caller that connects once.
func Dial(ctx context.Context, addrs []string, secret []byte, role Role) (*Conn, error) {
	dialer, err := NewDialer(secret, role)
	if err != nil {
		return nil, err
	}
	return dialer.Dial(ctx, addrs)
}

// Dial connects to the first of the addresses at which a holder of the secret answers.
func (d Dialer) Dial(ctx context.Context, addrs []string) (_ *Conn, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conns, failures := make(chan net.Conn), make(chan error, len(addrs))
	for next, failed := 0, 0; failed < len(addrs); {
		var later <-chan time.Time
		if next < len(addrs) {
			go dialOne(ctx, addrs[next], d.config, conns, failures)
			next, later = next+1, time.After(headStart)
		}
		select {
		case conn := <-conns:
			return NewConn(conn), nil
		case failure := <-failures:
			failed++
			if err == nil || errors.Is(failure, ErrWrongSecret) {
				err = failure
			}
		case <-later:
		}
	}
	return nil, err
}

func dialOne(ctx context.Context, addr string, config *tls.Config, conns chan<- net.Conn, failures chan<- error) {
	plain, err := (&net.Dialer{Timeout: connectTime}).DialContext(ctx, "tcp", addr)
	if err != nil {
		failures <- err
		return
	}
	conn := tls.Client(plain, config)
	if err = handshake(ctx, conn); err == nil {
		select {
		case conns <- conn:
			return
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	plain.Close()
	failures <- err
}

func handshake(ctx context.Context, conn *tls.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, handshakeTime)
	defer cancel()
	return conn.HandshakeContext(ctx)
}

// Accept calls admit, on a goroutine of its own, for each peer that proves to hold the secret of its role; nothing
// from any other is decoded. It returns when l is closed.
func Accept(l net.Listener, secret func(Role) ([]byte, error), admit func(*Conn, Role)) {
	configs := map[Role]func() (*tls.Config, error){}
	for _, role := range []Role{AsAgent, AsUser} {
		configs[role] = sync.OnceValues(func() (*tls.Config, error) {
			key, err := secret(role)
			if err != nil {
				return nil, err
			}
			return tlsConfig(key)
		})
	}
	byRole := &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if config, known := configs[Role(hello.ServerName)]; known {
			return config()
		}
		return nil, ErrWrongSecret
	}}
	ctx, cancelAll := context.WithCancel(context.Background())
	defer cancelAll()
	for limiter := acl.NewLimiter(acl.MaxHandshakes, acl.HandshakeGrace); ; {
		plain, err := NextConn(l)
		if err != nil {
			return
		}
		limiter.Admit(plain)
		go func() {
			conn := tls.Server(plain, byRole)
			err := handshake(ctx, conn)
			if !limiter.Release(plain) || err != nil {
				plain.Close()
				return
			}
			// The handshake has grown this goroutine's stack to several times what a link needs.
			go admit(NewConn(conn), Role(conn.ConnectionState().ServerName))
		}()
	}
}

// NextConn accepts a connection, waiting out a shortage of descriptors or memory.
func NextConn(l net.Listener) (net.Conn, error) {
	for {
		conn, err := l.Accept()
		if _, transient := errors.AsType[syscall.Errno](err); !transient {
			return conn, err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// Addrs returns the two ends' addresses, if the link is a TCP connection.
func (c *Conn) Addrs() (local, remote *net.TCPAddr) {
	if conn, ok := c.stream.(net.Conn); ok {
		local, _ = conn.LocalAddr().(*net.TCPAddr)
		remote, _ = conn.RemoteAddr().(*net.TCPAddr)
	}
	return local, remote
}
