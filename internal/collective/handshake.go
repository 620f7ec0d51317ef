package collective

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/collective/shm"
	"github.com/muster/muster/internal/collective/tcp"
)

// A connection begins with the dialer's hello, then the listener's, then each side's proof that it knows the key.
// The listener then answers with one byte, which on a Unix socket brings the shared memory with it.

// protocol changes whenever frames or algorithms do.
const protocol = "muster/2"

const (
	refused = iota
	accepted
)

var errRefused = errors.New("the peer prefers its own connection")

type hello struct {
	Protocol   [len(protocol)]byte
	Rank, Size uint32
	Generation uint32
	Encrypt    bool
	Nonce      [32]byte
}

// A session is a socket whose other end has proved itself.
type session struct {
	socket  net.Conn
	peer    int
	encrypt bool
	secret  []byte // of this connection alone
}

// handshake authenticates both ends. dialed is the rank that this side dialed, or -1 if this side is the listener.
func (e *Endpoint) handshake(socket net.Conn, dialed int) (*session, error) {
	if local, ok := socket.(*net.UnixConn); ok {
		if err := checkSameUser(local); err != nil {
			return nil, err
		}
	}
	mine := hello{
		Protocol: [len(protocol)]byte([]byte(protocol)), Rank: uint32(e.config.Rank), Size: uint32(e.config.Size),
		Generation: uint32(e.config.Generation), Encrypt: e.config.Encrypt,
	}
	_, _ = rand.Read(mine.Nonce[:]) // never fails
	var theirs hello
	if err := binary.Write(socket, binary.LittleEndian, &mine); err != nil {
		return nil, err
	}
	if err := binary.Read(socket, binary.LittleEndian, &theirs); err != nil {
		return nil, err
	}
	switch {
	case theirs.Protocol != mine.Protocol:
		return nil, fmt.Errorf("it speaks %q and this rank %q: run one version of muster", theirs.Protocol[:], protocol)
	case theirs.Size != mine.Size:
		return nil, fmt.Errorf("its world has %d ranks and this one %d", theirs.Size, mine.Size)
	case theirs.Generation != mine.Generation || theirs.Rank >= mine.Size || theirs.Rank == mine.Rank ||
		dialed >= 0 && int(theirs.Rank) != dialed:
		return nil, errors.New("another process answers at its address")
	}

	transcript := [2]hello{mine, theirs}
	if dialed < 0 {
		transcript = [2]hello{theirs, mine}
	}
	mac := hmac.New(sha256.New, e.config.Key)
	_ = binary.Write(mac, binary.LittleEndian, &transcript) // a hash takes anything
	s := &session{socket: socket, peer: int(theirs.Rank), encrypt: mine.Encrypt || theirs.Encrypt, secret: mac.Sum(nil)}

	var proof [sha256.Size]byte
	if _, err := socket.Write(s.derive("proof", e.config.Rank)[:]); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(socket, proof[:]); err != nil {
		return nil, err
	}
	if !hmac.Equal(proof[:], s.derive("proof", s.peer)[:]) {
		return nil, errors.New("it does not have this job's key")
	}
	return s, nil
}

func (s *session) derive(purpose string, sender int) *[sha256.Size]byte {
	mac := hmac.New(sha256.New, s.secret)
	_, _ = fmt.Fprint(mac, purpose, " ", sender)
	return (*[sha256.Size]byte)(mac.Sum(nil))
}

func (s *session) accept(l *link) error {
	local, ok := s.socket.(*net.UnixConn)
	if !ok {
		if _, err := s.socket.Write([]byte{accepted}); err != nil {
			return err
		}
		return s.installTCP(l)
	}
	l.endpoint.reserveDescriptors()
	memory, err := shm.Create(l.sharedChunk())
	if err != nil {
		return localError{fmt.Errorf("making shared memory: %w", err)}
	}
	defer closeDescriptor(memory)
	if _, _, err := local.WriteMsgUnix([]byte{accepted}, unix.UnixRights(memory), nil); err != nil {
		return err
	}
	return s.installShared(l, memory)
}

func (s *session) awaitAccept(l *link) error {
	answer := make([]byte, 1)
	local, ok := s.socket.(*net.UnixConn)
	if !ok {
		if _, err := io.ReadFull(s.socket, answer); err != nil {
			return err
		}
		if answer[0] != accepted {
			return errRefused
		}
		return s.installTCP(l)
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := local.ReadMsgUnix(answer, control)
	if err != nil {
		return err
	}
	if answer[0] != accepted {
		return errRefused
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		if memory, _ := unix.ParseUnixRights(&messages[0]); len(memory) == 1 {
			defer closeDescriptor(memory[0])
			return s.installShared(l, memory[0])
		}
	}
	// The kernel drops a descriptor for which there is no room.
	return fmt.Errorf("receiving shared memory: %w", unix.EMFILE)
}

func (s *session) installTCP(l *link) error {
	l.endpoint.reserveDescriptors()
	fd, err := s.detach()
	if err != nil {
		return err
	}
	var writeKey, readKey *[sha256.Size]byte
	if s.encrypt {
		writeKey, readKey = s.derive("frames", l.endpoint.config.Rank), s.derive("frames", s.peer)
	}
	l.install(tcp.New(fd, writeKey, readKey), tcp.MaxPayload, false)
	return nil
}

func (s *session) installShared(l *link, memory int) error {
	l.endpoint.reserveDescriptors()
	fd, err := s.detach()
	if err != nil {
		return err
	}
	conn, err := shm.New(memory, fd, l.endpoint.config.Rank < s.peer, l.sharedChunk())
	if err != nil {
		closeDescriptor(fd)
		return localError{fmt.Errorf("mapping shared memory: %w", err)}
	}
	l.install(conn, l.sharedChunk(), true)
	return nil
}

// detach returns a descriptor of the socket that Go's poller does not watch.
func (s *session) detach() (fd int, err error) {
	raw, err := s.socket.(syscall.Conn).SyscallConn()
	if err != nil {
		return -1, err
	}
	closed := raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(closed, err)
}

func closeDescriptor(fd int) { _ = unix.Close(fd) }
