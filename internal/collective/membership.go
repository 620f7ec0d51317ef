package collective

import (
	"slices"

	"github.com/muster/muster/internal/collective/frame"
)

// This file detects a membership mismatch: ranks have given one name to different lists of members. The sign is that a
// peer which a call needs has begun a collective in a group of the same name that this rank does not have. From a peer
// that the call does not need, that proves nothing: it may have finished the call, and used the name again.

func shareName(id, other uint64) bool { return id != other && id>>32 == other>>32 }

func (e *Endpoint) knows(group uint64) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	_, known := e.groups[group]
	return known || slices.Contains(e.freed, group)
}

// conflictingGroup returns the unknown group with this stream's name in which the peer has begun a collective, or 0.
func (l *link) conflictingGroup(s *frame.Stream) uint64 {
	l.reading.Lock()
	defer l.reading.Unlock()
	counts := func(epoch, group uint64) bool {
		if epoch != s.Epoch || !shareName(group, s.Group) || l.endpoint.knows(group) {
			return false
		}
		// A name may be used again, and a group that failed under it leaves frames behind.
		failure := l.controls[controlKey{epoch, group, frame.Failure}].Error
		return failure == nil || failure.Reason == Mismatch
	}
	for p := l.unexpectedHead; p != nil; p = p.next {
		if h := &p.header; h.Kind == frame.Collective && counts(h.Epoch, h.Group) {
			return h.Group
		}
	}
	for key, n := range l.controls {
		// A peer that saw the difference first may have failed before it sent a frame.
		if (key.kind == frame.OtherMembers || n.Error != nil && n.Error.OtherGroup != 0) && counts(key.epoch, key.group) {
			return key.group
		}
	}
	return 0
}

// announceMembership tells the members that seem to have another list about this call, once each. Different lists choose
// different leaders, so such a member may be waiting for this rank though this rank is not waiting for it.
func (c *call) announceMembership(announcedTo []*link) []*link {
	for _, l := range c.watched {
		if l.conflictingGroup(&c.header.Stream) != 0 && !slices.Contains(announcedTo, l) {
			announcedTo = append(announcedTo, l)
			c.endpoint.sendControl([]*link{l}, &c.header.Stream, frame.OtherMembers, control{Missing: []int{l.rank}})
		}
	}
	return announcedTo
}

func (c *call) membershipMismatch(l *link, other uint64) *Error {
	me := c.endpoint.config.Rank
	err := c.errorf(Mismatch, []int{min(me, l.rank), max(me, l.rank)}, nil,
		"on rank %d its members are %v, but rank %d has another list", me, c.group.ranks, l.rank)
	err.OtherGroup = other
	return err
}

// failBothGroups has each of the two ranks that err names connect to all of its own members, to tell them. The links
// that a collective uses would not do, since they may lead through a rank that has the other list.
func (c *call) failBothGroups(err *Error) {
	g := c.group
	if !slices.Contains(err.Ranks, c.endpoint.config.Rank) {
		return
	}
	for _, l := range g.others {
		l.connect()
		if err.OtherGroup != g.id && slices.Contains(err.Ranks, l.rank) {
			theirs := frame.Stream{Epoch: c.header.Epoch, Group: err.OtherGroup}
			c.endpoint.sendControl([]*link{l}, &theirs, frame.Failure, control{Call: 1, Error: err})
		}
	}
}
