package muster

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"sync/atomic"

	"github.com/muster/muster/internal/wire/client"
	"github.com/muster/muster/internal/wire/proto"
)

// noRecovery is set in a pool's worker, and during the outermost call of Recoverable.
var noRecovery atomic.Bool

// Recoverable calls f with the group of all ranks, and calls it again on every rank after a dead rank has been
// replaced, as --max-restarts allows. It returns once f has returned on every rank, or with this rank's own error, or
// with one that says that the attempt has failed and cannot recover.
//
// When a rank dies, the others' collectives and store calls fail, and f must return that error. What lives outside f
// survives, but no group does. Each call gets a fresh world and an empty store, and should begin by copying the state
// from a rank that has come furthest, as the replacement has none and the survivors can be a step apart.
//
// Outside a muster job, in a task and within another Recoverable, f is just called.
func Recoverable(ctx context.Context, f func(ctx context.Context, world *Group) error) error {
	call := func() error {
		world, err := Init(ctx)
		if err != nil {
			return err
		}
		defer world.Close()
		return f(ctx, world)
	}
	rank, inside := client.Inside()
	if !inside || rank < 0 || noRecovery.Swap(true) {
		return call()
	}
	defer noRecovery.Store(false)
	session, _, err := client.Enclosing(ctx)
	if err != nil {
		return publicError(err)
	}
	defer session.Close()
	for {
		entered, err := client.Ask[proto.Entered](ctx, session, proto.Enter{})
		if err != nil {
			return publicError(err)
		}
		beginAttempt(entered.Attempt)
		failure := call()
		if entered.Plain {
			return failure
		}
		var leave proto.Leave
		if failure != nil {
			leave = proto.Leave{Error: describe(failure), Secondary: secondaryKind(failure) != ""}
		}
		outcome, err := client.Ask[proto.Outcome](ctx, session, leave)
		if err != nil || !outcome.Again {
			return cmp.Or(failure, publicError(err))
		}
		leaveWorlds()
	}
}

func beginAttempt(number int) {
	os.Setenv(proto.EnvAttempt, strconv.Itoa(number))
	os.Setenv("TORCHELASTIC_RESTART_COUNT", strconv.Itoa(number))
}

// secondaryKind is the kind of an error that only tells of another rank's death or failure, and else empty.
func secondaryKind(err error) proto.Kind {
	if _, died := errors.AsType[*RankDiedError](err); died {
		return proto.KindRankDied
	}
	if reply, _ := errors.AsType[proto.Error](err); reply.Kind == proto.KindAborted {
		return reply.Kind
	}
	return ""
}
