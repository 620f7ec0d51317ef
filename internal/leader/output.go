package leader

import (
	"bytes"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// floorPoll is how often text that waits for another agent's line looks whether that has run out of time.
const floorPoll = 30 * time.Millisecond

// screen keeps the lines of different agents apart at a driver, as each agent does those of its ranks.
type screen struct {
	console *output.Console
	shown   bytes.Buffer       // what the console has made of the latest text
	voices  map[speaker]*voice // of those in the middle of a line
	waiting []piece
	polling bool
}

type speaker struct {
	agent  *client
	source uint64
	stderr bool
}

type voice struct {
	*output.Writer
	yielded bool
}

// piece is one Output. An empty one tells that the speaker's unfinished line will not go on.
type piece struct {
	speaker
	call uint64
	text []byte
}

func newScreen() *screen {
	s := &screen{voices: map[speaker]*voice{}}
	s.console = output.NewConsole(&s.shown, &s.shown, output.Traits{}, nil)
	return s
}

func (s *screen) voice(of speaker) *voice {
	if s.voices[of] == nil {
		sink := s.console.Out
		if of.stderr {
			sink = s.console.Err
		}
		s.voices[of] = &voice{Writer: sink.Plain()}
	}
	return s.voices[of]
}

func (p *pool) passOutput(c *client, f wire.Frame, m proto.Output) error {
	driver := p.l.clients[m.Driver]
	if driver == nil {
		return errUnwanted
	}
	if driver.screen == nil {
		driver.screen = newScreen()
	}
	text, err := f.Body.Read()
	if err != nil || len(driver.screen.waiting) >= debtsPerRank*len(p.lanes) {
		return errUnwanted
	}
	driver.screen.waiting = append(driver.screen.waiting, piece{speaker{c, m.Source, m.Stderr}, f.Call, text})
	p.showWaiting(driver)
	return nil
}

// showWaiting passes on, oldest first, the pieces that need not wait for the end of another's line.
func (p *pool) showWaiting(driver *client) {
	s := driver.screen
	for i := 0; i < len(s.waiting); i++ {
		next := s.waiting[i]
		wanted := !driver.gone && p.l.machine.Running()
		if wanted && len(next.text) > 0 && s.voice(next.speaker).MustWait() {
			continue
		}
		s.waiting, i = slices.Delete(s.waiting, i, i+1), -1 // it may free the floor for an older one
		if err := p.show(driver, next, wanted); err != nil {
			next.agent.reply(next.call, proto.Refuse(err))
		}
	}
	if len(s.waiting) > 0 && !s.polling {
		s.polling = true
		p.l.loop.After(floorPoll, func() { s.polling = false; p.showWaiting(driver) })
	}
}

func (p *pool) show(driver *client, next piece, wanted bool) error {
	s, v := driver.screen, driver.screen.voice(next.speaker)
	if v.yielded = !wanted || len(next.text) == 0; v.yielded {
		v.ReleaseLine()
		return errUnwanted // so the job's own output, which may have the start of the line, hears of it too
	}
	v.Write(next.text)
	maps.DeleteFunc(s.voices, func(of speaker, other *voice) bool { // their lines have now ended, or been broken off
		return of.stderr == next.stderr && other.yielded || other == v && next.text[len(next.text)-1] == '\n'
	})
	defer s.shown.Reset()
	return p.owe(driver, debt{creditor: next.agent, call: next.call}, proto.Output{Stderr: next.stderr}, wire.Bytes(bytes.Clone(s.shown.Bytes())))
}
