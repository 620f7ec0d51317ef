package leader

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/muster/muster/internal/diagnose/printable"
	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/observe/status"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// mostBreakpointNotices ranks that wait at once are each announced.
const mostBreakpointNotices = 16

// breakpoints joins processes that are in pdb to debuggers. It keeps each unanswered prompt, so debuggers may come and
// go without the rank's knowledge.
type breakpoints struct {
	*gang
	byRank    map[int][]*breakpoint // oldest first; a rank may have several threads and processes
	following map[int]*debugger     // by rank
	attended  int                   // how many have a debugger
	leftAt    time.Time             // when a debugger last left one
	prompts   uint64
}

// breakpoint is a process's time in pdb, from breakpoint() until it continues.
type breakpoint struct {
	rank     *client
	driver   *client // of the task that it is in, unless that has declined
	debugger *debugger
	timeout  *time.Timer
	expired  error // the reply to all its prompts, once nobody has come

	prompt proto.Prompt
	text   []byte
	call   uint64 // of the prompt; 0 once that is answered
	since  time.Time
}

// debugger is a client that shows one breakpoint at a time.
type debugger struct {
	*client
	follows int // a rank, or job.Nobody for a driver
	current *breakpoint
	queue   []*breakpoint
}

// serve handles the messages of proto/debug.go that follow Debug.
func (b *breakpoints) serve(c *client, f wire.Frame) error {
	body, err := f.Body.Read()
	if err != nil {
		return err
	}
	if m, prompts := f.Message.(proto.Prompt); prompts {
		return b.prompted(c, f.Call, m, slices.Clone(body))
	}
	if c.debugger == nil || c.debugger.current == nil { // the rank has gone on meanwhile
		return nil
	}
	p := c.debugger.current
	switch m, answers := f.Message.(proto.Answer); {
	case !answers:
		p.rank.reply(0, proto.StopCommand{})
	case m.Number != p.prompt.Number:
	case m.Decline:
		p.driver = nil
		b.release(p)
		b.offer(p)
	default:
		p.answer(proto.OK{}, slices.Clone(body))
	}
	return nil
}

func (b *breakpoints) prompted(c *client, call uint64, m proto.Prompt, text []byte) error {
	if c.Rank == job.Nobody || call == 0 {
		return errors.New("only a rank can be at a breakpoint")
	}
	first := c.breakpoint == nil
	if first {
		c.breakpoint = &breakpoint{rank: c, driver: b.clients[b.taskOf(c.Rank).Driver]}
	}
	p := c.breakpoint
	if p.expired != nil {
		return p.expired
	}
	b.prompts++
	m.Number, m.Where = b.prompts, fmt.Sprintf("%.200s", printable.Line(m.Where))
	p.prompt, p.text, p.call, p.since = m, text, call, time.Now()
	switch {
	case first:
		b.byRank[c.Rank] = append(b.byRank[c.Rank], p)
		b.expire(p)
		b.offer(p)
	case p.debugger != nil:
		p.show("")
	case !m.Input:
		p.answer(proto.OK{}, nil)
	}
	return nil
}

func (p *breakpoint) show(heading string) {
	if p.call != 0 {
		p.debugger.send(wire.Frame{Message: p.prompt, Body: wire.Bytes(append([]byte(heading), p.text...))})
	}
}

func (p *breakpoint) answer(reply any, line []byte) {
	if p.call != 0 {
		p.rank.send(wire.Frame{Message: reply, Call: p.call, Body: wire.Bytes(line)})
		p.call = 0
	}
}

// expire ends the wait at a breakpoint once the job has had no debugger for the start timeout. A person debugs one
// rank at a time, so the others must wait for as long as that takes.
func (b *breakpoints) expire(p *breakpoint) {
	left := b.Spec.StartTimeout
	if p.rank.gone {
		return
	}
	if b.attended == 0 && p.call != 0 {
		left -= min(time.Since(p.since), time.Since(b.leftAt))
	}
	if left > 0 {
		p.timeout = b.loop.After(left, func() { b.expire(p) })
		return
	}
	why := fmt.Sprintf("nobody came to rank %d's breakpoint within %s", p.rank.Rank, job.Span(b.Spec.StartTimeout))
	if len(b.byRank) <= mostBreakpointNotices {
		b.say(why)
	}
	p.expired = proto.Error{Kind: proto.KindTimeout, Message: why}
	p.answer(p.expired, nil)
}

// offer finds a debugger for a breakpoint, or else tells the user.
func (b *breakpoints) offer(p *breakpoint) {
	d := b.following[p.rank.Rank]
	if d == nil && p.driver != nil {
		d = p.driver.debugger
	}
	switch {
	case d != nil:
		d.queue = append(d.queue, p)
		b.next(d)
	case len(b.byRank) <= mostBreakpointNotices:
		b.say(b.invitation(job.RankSet{p.rank.Rank}))
	case len(b.byRank) == mostBreakpointNotices+1:
		b.say(fmt.Sprintf("more ranks are at breakpoints: `muster status %s` lists them", b.Job))
	}
}

// next gives a debugger that is free the oldest breakpoint that waits for it.
func (b *breakpoints) next(d *debugger) {
	for d.current == nil && len(d.queue) > 0 {
		p := d.queue[0]
		d.queue = d.queue[1:]
		if !p.rank.gone && p.debugger == nil {
			d.current, p.debugger = p, d
			b.attended++
			p.show(fmt.Sprintf("muster: %s is at %s\n", job.RankSet{p.rank.Rank}.NamedIn(b.role.Name), p.prompt.Where))
		}
	}
}

// release parts a breakpoint from its debugger.
func (b *breakpoints) release(p *breakpoint) {
	d := p.debugger
	d.current, p.debugger = nil, nil
	b.attended--
	b.leftAt = time.Now()
	if !p.prompt.Input {
		p.answer(proto.OK{}, nil)
	}
	d.reply(0, proto.Resumed{})
	b.next(d)
}

// debug makes a client a debugger: of the gang that it names, or else of the one that has breakpoints.
func (l *Leader) debug(c *client, call uint64, m proto.Debug) error {
	waiting := slices.DeleteFunc(slices.Clone(l.gangs), func(g *gang) bool { return len(g.breakpoints.byRank) == 0 })
	switch {
	case c.debugger != nil || c.Rank != job.Nobody:
		return errors.New("this client is a rank or a debugger already")
	case m.Tasks:
		c.debugger = &debugger{client: c, follows: job.Nobody}
		return nil
	case m.Role != "":
		g, err := l.findGang(m.Role)
		if err != nil {
			return err
		}
		return g.breakpoints.attend(c, call, m.Rank)
	case len(waiting) > 1:
		return fmt.Errorf("ranks of %s are at breakpoints, so name one: muster debug %s ROLE:RANK", strings.Join(namesOf(waiting), " and "), l.Job)
	}
	return append(waiting, l.gangs[0])[0].breakpoints.attend(c, call, m.Rank)
}

func (b *breakpoints) attend(c *client, call uint64, named int) error {
	rank, err := b.choose(named)
	if err != nil {
		return err
	}
	c.gang = b.gang
	c.debugger = &debugger{client: c, follows: rank, queue: slices.Clone(b.byRank[rank])}
	b.following[rank] = c.debugger
	c.reply(call, proto.Debugging{Role: b.role.Name, Rank: rank})
	b.next(c.debugger)
	return nil
}

// choose checks the rank that the user has named, or picks the only one that waits.
func (b *breakpoints) choose(rank int) (int, error) {
	taken := func(rank int) bool {
		return b.following[rank] != nil || slices.ContainsFunc(b.byRank[rank], func(p *breakpoint) bool { return p.debugger != nil })
	}
	all := job.RankSet(slices.Sorted(maps.Keys(b.byRank)))
	free := slices.DeleteFunc(slices.Clone(all), taken)
	switch {
	case rank >= b.plan.Size && b.plan.Size > 0:
		return 0, fmt.Errorf("job %s has no %s: its last is %d", b.Job, job.RankSet{rank}.NamedIn(b.role.Name), b.plan.Size-1)
	case len(all) == 0 && b.atBreakpoint():
		return 0, fmt.Errorf("no rank of role %s is at a breakpoint", b.role.Name)
	case len(all) == 0:
		return 0, fmt.Errorf("no rank of job %s is at a breakpoint", b.Job)
	case rank == job.Nobody && len(free) == 1:
		return free[0], nil
	case rank == job.Nobody && len(free) > 1:
		return 0, fmt.Errorf("%s are at breakpoints, so name one: muster debug %s RANK", free.Named(), b.Job)
	case rank == job.Nobody:
		return 0, fmt.Errorf("%s %s a debugger already", all.Named(), all.Agree("has", "have"))
	case taken(rank):
		return 0, fmt.Errorf("rank %d has a debugger already", rank)
	case !all.Has(rank):
		return 0, fmt.Errorf("rank %d is not at a breakpoint, but %s %s", rank, all.Named(), all.Agree("is", "are"))
	}
	return rank, nil
}

// detached deals with a client that has gone.
func (b *breakpoints) detached(c *client) {
	if p := c.breakpoint; p != nil {
		p.timeout.Stop()
		b.byRank[c.Rank] = slices.DeleteFunc(b.byRank[c.Rank], func(other *breakpoint) bool { return other == p })
		if len(b.byRank[c.Rank]) == 0 {
			delete(b.byRank, c.Rank)
		}
		if p.debugger != nil {
			b.release(p)
		}
	}
	if d := c.debugger; d != nil {
		delete(b.following, d.follows)
		waiting := d.queue
		c.debugger, d.queue = nil, nil
		if p := d.current; p != nil {
			waiting = slices.Insert(waiting, 0, p)
			b.release(p)
		}
		for _, p := range waiting {
			if !p.rank.gone && p.debugger == nil {
				b.offer(p)
			}
		}
	}
}

func (b *breakpoints) exited(rank int) {
	if d := b.following[rank]; d != nil {
		d.reply(0, proto.Resumed{Exited: true})
	}
}

// atBreakpoint reports whether any gang waits for a person, and so may keep the others waiting.
func (l *Leader) atBreakpoint() bool {
	return slices.ContainsFunc(l.gangs, func(g *gang) bool { return g.breakpoints.holding() })
}

// holding reports whether the gang waits for a person.
func (b *breakpoints) holding() bool {
	for _, points := range b.byRank {
		if slices.ContainsFunc(points, func(p *breakpoint) bool { return p.call != 0 }) {
			return true
		}
	}
	return b.attended > 0
}

func (b *breakpoints) invitation(ranks job.RankSet) string {
	return fmt.Sprintf("%s %s: muster debug %s %s", ranks.Named(), ranks.Agree("is at a breakpoint", "are at breakpoints"), b.Job,
		job.Label(b.role.Name, strconv.Itoa(ranks[0])))
}

// describe adds the breakpoints to a status. They explain whatever else it shows.
func (b *breakpoints) describe(s *status.Status) {
	if !b.holding() {
		return
	}
	for i, r := range s.Ranks {
		if points := b.byRank[r.Rank]; points != nil {
			s.Ranks[i].Breakpoint = points[0].prompt.Where
		}
	}
	s.Diagnosis = b.invitation(slices.Sorted(maps.Keys(b.byRank)))
}
