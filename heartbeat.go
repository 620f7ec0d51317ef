package muster

import (
	"context"
	"sync"
	"time"

	"github.com/muster/muster/internal/collective/world"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

var (
	heartbeats       world.Throttle
	heartbeatSession = sync.OnceValue(func() *client.Session {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		session, _, _ := client.Enclosing(ctx)
		return session
	})
)

// Heartbeat says that this rank makes progress. From the first call on, --hang-timeout counts nothing else. It is
// cheap enough for any loop, and does nothing outside a job.
func Heartbeat() {
	if !heartbeats.Allow() {
		return
	}
	if session := heartbeatSession(); session != nil {
		session.Send(wire.Frame{Message: proto.Heartbeat{}})
	}
}
