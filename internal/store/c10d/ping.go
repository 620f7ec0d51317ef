package c10d

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"time"
)

// Ping does what torch's client does first, and so finds out whether the store at this address would serve it.
func Ping(ctx context.Context, address string, timeout time.Duration) error {
	dialer := net.Dialer{Deadline: time.Now().Add(timeout)}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(dialer.Deadline); err != nil {
		return err
	}
	var nonce [4]byte
	request := binary.LittleEndian.AppendUint32([]byte{byte(opValidate)}, magic)
	request = append(append(request, byte(opPing)), nonce[:]...)
	if _, err := conn.Write(request); err != nil {
		return err
	}
	_, err = io.ReadFull(conn, nonce[:])
	return err
}
