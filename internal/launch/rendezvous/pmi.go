package rendezvous

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/internal/host/state"
	"github.com/muster/muster/internal/launch/engine"
	"github.com/muster/muster/internal/store/pmi"
)

// The leader's keys. An address has a key of its own because a value holds less than a large host's list.
const (
	countKey   = "muster-addresses"
	addressKey = "muster-address-"
	secretKey  = "muster-secret"
	// usersSecret stands in for a secret that the user gave, which is not handed to the engine.
	usersSecret = "given"
)

const finalizeTime = time.Second

// pmiServer meets through the engine's PMI-1 server: the leader puts, all pass one barrier, the others get.
type pmiServer struct {
	engine string
	secret []byte
	fd     int

	greeted bool
	// The exchange happens once: after it the connection belongs to the rank, and a barrier more would hang.
	done    bool
	contact Contact
	err     error
}

func openPMI(p engine.Placement, secret []byte) (*pmiServer, error) {
	if !isSocket(p.PMIFD) {
		return nil, fmt.Errorf("PMI_FD=%d is not an open socket: have the program that started muster pass that descriptor on, or %s",
			p.PMIFD, byHand(secret))
	}
	return &pmiServer{engine: p.Engine, secret: secret, fd: p.PMIFD}, nil
}

func (s *pmiServer) announce(ctx context.Context, addrs []string) (Contact, error) {
	return s.once(ctx, func(client *pmi.Client) (Contact, error) {
		contact, sent := Contact{addrs, s.secret}, usersSecret
		if s.secret == nil {
			contact.Secret = state.NewSecret()
			sent = string(contact.Secret)
		}
		pairs := [][2]string{{secretKey, sent}, {countKey, strconv.Itoa(len(addrs))}}
		for i, addr := range addrs {
			pairs = append(pairs, [2]string{addressKey + strconv.Itoa(i), addr})
		}
		for _, pair := range pairs {
			if err := client.Put(pair[0], pair[1]); err != nil {
				return Contact{}, err
			}
		}
		return contact, client.Barrier()
	})
}

func (s *pmiServer) find(ctx context.Context) (Contact, error) {
	contact, err := s.once(ctx, fetch)
	switch leaderHas := string(contact.Secret) == usersSecret; {
	case err != nil:
		return Contact{}, err
	case leaderHas != (s.secret != nil):
		return Contact{}, errors.New("only some agents were given a secret: set MUSTER_SECRET on all of them or on none")
	case leaderHas:
		contact.Secret = s.secret
	}
	return contact, nil
}

func fetch(client *pmi.Client) (Contact, error) {
	if err := client.Barrier(); err != nil {
		return Contact{}, err
	}
	secret, err := client.Get(secretKey)
	if err != nil {
		return Contact{}, err
	}
	text, err := client.Get(countKey)
	if err != nil {
		return Contact{}, err
	}
	count, err := strconv.Atoi(text)
	if err != nil || count < 1 || secret == "" {
		return Contact{}, fmt.Errorf("the leader's keys are damaged: %s is %.40q, and the secret has %d bytes", countKey, text, len(secret))
	}
	contact := Contact{Secret: []byte(secret)}
	for i := range count {
		addr, err := client.Get(addressKey + strconv.Itoa(i))
		if err != nil {
			return Contact{}, err
		}
		contact.Addrs = append(contact.Addrs, addr)
	}
	return contact, nil
}

func (s *pmiServer) once(ctx context.Context, exchange func(*pmi.Client) (Contact, error)) (Contact, error) {
	if s.done {
		return s.contact, s.err
	}
	s.done = true
	client, err := pmi.NewClient(borrowed{ctx, s.fd})
	if err == nil {
		s.greeted = true
		s.contact, err = exchange(client)
	}
	switch {
	case err == nil:
	case ctx.Err() != nil:
		s.err = fmt.Errorf("waiting for %v: %w", s, context.Cause(ctx))
	case !s.greeted:
		s.err = fmt.Errorf("%w; %s serves one MPI program or muster command per launch: start each with its own, or %s",
			err, s.engine, byHand(s.secret))
	default:
		s.err = fmt.Errorf("the agents cannot meet through %s: %w", s.engine, err)
	}
	return s.contact, s.err
}

// finalize does not go through the client, as a rank has had the connection since: it may have finalized, so that
// the server has hung up, or died with a reply still to come.
func (s *pmiServer) finalize() {
	if !s.greeted {
		return
	}
	s.greeted = false
	ctx, cancel := context.WithTimeout(context.Background(), finalizeTime)
	defer cancel()
	conn := borrowed{ctx, s.fd}
	if _, err := io.WriteString(conn, "cmd=finalize\n"); err != nil {
		return
	}
	for replies := bufio.NewScanner(conn); replies.Scan(); {
		if strings.Contains(replies.Text(), "cmd=finalize_ack") {
			return
		}
	}
}

func (s *pmiServer) String() string {
	return fmt.Sprintf("every task that %s started to run muster and reach its PMI barrier", s.engine)
}
