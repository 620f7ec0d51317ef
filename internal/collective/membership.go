package collective

import (
	"slices"

	"github.com/muster/muster/internal/collective/frame"
)

// This file finds out that ranks have given one name to different lists of members, and so made groups that are
// namesakes. The proof is that a peer which a call needs is in a namesake that this rank has never made. Of any other
// peer that shows nothing: it may have finished the call, and used the name again.

func namesakes(id, other uint64) bool { return id != other && id>>32 == other>>32 }

func (e *Endpoint) knows(group uint64) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.groups[group].Value() != nil
}

// namesake returns the unknown group with this stream's name in which the peer has begun a collective, or 0.
func (l *link) namesake(s *frame.Stream) uint64 {
	l.reading.Lock()
	defer l.reading.Unlock()
	counts := func(epoch, group uint64) bool {
		if epoch != s.Epoch || !namesakes(group, s.Group) || l.endpoint.knows(group) {
			return false
		}
		// A name may be used again, and a group that failed under it leaves frames behind.
		failure := l.notices[noticeKey{epoch, group, frame.Failure}].Error
		return failure == nil || failure.Reason == Mismatch
	}
	for p := l.first; p != nil; p = p.next {
		if h := &p.header; h.Kind == frame.Collective && counts(h.Epoch, h.Group) {
			return h.Group
		}
	}
	for key, n := range l.notices {
		// A peer that saw the difference first may have failed before it sent a frame.
		if (key.kind == frame.Namesake || n.Error != nil && n.Error.Namesake != 0) && counts(key.epoch, key.group) {
			return key.group
		}
	}
	return 0
}

// answerNamesakes shows this call to the members that seem to be in a namesake, and adds them to answered. Different
// lists choose different leaders, so such a member may need this rank without being needed in turn.
func (c *call) answerNamesakes(answered []*link) []*link {
	for _, l := range c.watched {
		if l.namesake(&c.header.Stream) != 0 && !slices.Contains(answered, l) {
			answered = append(answered, l)
			c.endpoint.post([]*link{l}, &c.header.Stream, frame.Namesake, notice{Missing: []int{l.rank}})
		}
	}
	return answered
}

func (c *call) otherMembers(l *link, namesake uint64) *Error {
	me := c.endpoint.config.Rank
	err := c.errorf(Mismatch, []int{min(me, l.rank), max(me, l.rank)}, nil,
		"on rank %d its members are %v, but rank %d has another list", me, c.group.ranks, l.rank)
	err.Namesake = namesake
	return err
}

// failNamesake has each of the two ranks that err names reach all of its own members. The links that a collective
// uses would not do, since they may lead through a rank that has the other list.
func (c *call) failNamesake(err *Error) {
	g := c.group
	if !slices.Contains(err.Ranks, c.endpoint.config.Rank) {
		return
	}
	for _, l := range g.others {
		l.connect()
		if err.Namesake != g.id && slices.Contains(err.Ranks, l.rank) {
			theirs := frame.Stream{Epoch: c.header.Epoch, Group: err.Namesake}
			c.endpoint.post([]*link{l}, &theirs, frame.Failure, notice{Call: 1, Error: err})
		}
	}
}
