package pool

import (
	"slices"
	"sort"
	"time"
)

type timer struct {
	at   time.Time
	fire func()
}

// timers are sorted by time. A new one mostly goes last, and the one that is stopped is mostly the first.
type timers []*timer

// Deadline says when the machine wants a Tick; the zero time means never.
func (m *Machine) Deadline() time.Time {
	if len(m.timers) == 0 {
		return time.Time{}
	}
	return m.timers[0].at
}

func (m *Machine) after(d time.Duration, fire func()) *timer {
	t := &timer{m.now.Add(d), fire}
	at := sort.Search(len(m.timers), func(i int) bool { return m.timers[i].at.After(t.at) })
	m.timers = slices.Insert(m.timers, at, t)
	return t
}

// stop takes a timer out, unless it is nil or has fired.
func (ts *timers) stop(t *timer) {
	if t == nil {
		return
	}
	if at := slices.Index(*ts, t); at >= 0 {
		*ts = slices.Delete(*ts, at, at+1)
	}
}

func (m *Machine) tick() {
	for len(m.timers) > 0 && !m.timers[0].at.After(m.now) {
		t := m.timers[0]
		m.timers = m.timers[1:]
		t.fire()
	}
}
