package leader

import (
	"bytes"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/host/output"
	"github.com/muster/muster/internal/pool"
	"github.com/muster/muster/internal/wire"
	"github.com/muster/muster/internal/wire/proto"
)

// linePoll is how often text that waits for another agent's line looks whether that has run out of time.
const linePoll = 30 * time.Millisecond

// outputMerger keeps the lines of different agents apart at a driver, as each agent does those of its ranks.
type outputMerger struct {
	console *output.Console
	merged  bytes.Buffer           // what the console has made of the latest text
	lines   map[source]*sourceLine // of those in the middle of one
	waiting []piece
	polling bool
}

type source struct {
	agent  *client
	number uint64
	stderr bool
}

type sourceLine struct {
	*output.Writer
	released bool
}

// piece is one Output. An empty one tells that its source's unfinished line will not go on.
type piece struct {
	source
	call uint64
	text []byte
}

func newOutputMerger() *outputMerger {
	m := &outputMerger{lines: map[source]*sourceLine{}}
	m.console = output.NewConsole(&m.merged, &m.merged, output.Traits{}, nil)
	return m
}

func (m *outputMerger) line(of source) *sourceLine {
	if m.lines[of] == nil {
		sink := m.console.Out
		if of.stderr {
			sink = m.console.Err
		}
		m.lines[of] = &sourceLine{Writer: sink.Plain()}
	}
	return m.lines[of]
}

// merge returns the text to pass on for a piece, or nil if there is none or it is not wanted.
func (m *outputMerger) merge(p piece, wanted bool) []byte {
	line := m.line(p.source)
	line.released = !wanted || len(p.text) == 0
	if line.released {
		line.ReleaseLine()
		return nil
	}
	line.Write(p.text)
	maps.DeleteFunc(m.lines, func(of source, other *sourceLine) bool { // their lines have now ended, or been broken off
		return of.stderr == p.stderr && other.released || other == line && p.text[len(p.text)-1] == '\n'
	})
	defer m.merged.Reset()
	return append([]byte{}, m.merged.Bytes()...)
}

func (l *Leader) mergeOutput(agent *client, f wire.Frame, m proto.Output) error {
	driver := l.clients[pool.Client(m.Driver)]
	if driver == nil || driver.gang == nil {
		return pool.ErrUnwanted
	}
	if driver.output == nil {
		driver.output = newOutputMerger()
	}
	text, err := f.Body.Read()
	if err != nil || len(driver.output.waiting) >= pool.MaxUnackedPerRank*driver.gang.plan.Size {
		return pool.ErrUnwanted
	}
	driver.output.waiting = append(driver.output.waiting, piece{source{agent, m.Source, m.Stderr}, f.Call, text})
	driver.gang.passOutput(driver)
	return nil
}

// passOutput passes on, oldest first, the pieces that need not wait for the end of another's line.
func (g *gang) passOutput(driver *client) {
	m := driver.output
	for i := 0; i < len(m.waiting); i++ {
		next := m.waiting[i]
		wanted := !driver.gone && g.running()
		if wanted && len(next.text) > 0 && m.line(next.source).MustWait() {
			continue
		}
		m.waiting, i = slices.Delete(m.waiting, i, i+1), -1 // it may end the line that an older one waits for
		if text := m.merge(next, wanted); text != nil {
			message := proto.Output{Driver: uint64(driver.id), Stderr: next.stderr}
			g.stepPool(pool.Request{From: next.agent.id, Call: next.call, Message: message, Body: wire.Bytes(text)})
		} else { // so the job's own output, which may have the start of the line, hears of it too
			next.agent.reply(next.call, proto.Refuse(pool.ErrUnwanted))
		}
	}
	if len(m.waiting) > 0 && !m.polling {
		m.polling = true
		g.loop.After(linePoll, func() {
			m.polling = false
			g.passOutput(driver)
		})
	}
}
