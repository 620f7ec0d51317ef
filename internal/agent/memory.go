package agent

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/muster/muster/internal/host"
	"github.com/muster/muster/internal/host/proc"
)

const (
	memoryInterval = 250 * time.Millisecond
	// The warning comes at the first of these percentages of the limit, and again only after a fall to the second.
	memoryHigh, memoryLow = 95, 80
)

// watchMemory warns of a lack of memory where the kernel would kill the agent together with its ranks, since nobody
// could tell of it afterwards.
func (a *Agent) watchMemory() {
	if !host.OOMGroup() {
		return
	}
	ticker := time.NewTicker(memoryInterval)
	defer ticker.Stop()
	for warned := false; ; {
		select {
		case <-ticker.C:
		case <-a.closed:
			return
		}
		switch used, limit := host.MemoryUse(); {
		case used*100 <= limit*memoryLow:
			warned = false
		case used*100 >= limit*memoryHigh && !warned:
			warned = true
			line := fmt.Sprintf("%s is running out of memory: %d of its cgroup's %d MiB are in use%s", a.Host, used>>20, limit>>20, a.largestChild())
			a.loop.Post(func() {
				a.say(func() {
					a.Console.Say(line, "at the limit the kernel kills muster too (memory.oom.group), and leaves no verdict here")
				})
			})
		}
	}
}

// largestChild names the process that holds the most memory, with its descendants. It runs off the loop.
func (a *Agent) largestChild() string {
	var names []string
	var pids []int
	listed := a.loop.Call(func() {
		for _, g := range a.groups {
			for _, m := range g.members {
				if m.PID != 0 && m.ended.IsZero() {
					names, pids = append(names, m.FullName()), append(pids, m.PID)
				}
			}
		}
	})
	if !listed || len(pids) == 0 {
		return ""
	}
	usages := proc.Measure(pids)
	most := slices.MaxFunc(usages, func(a, b proc.Usage) int { return cmp.Compare(a.Memory, b.Memory) }).Memory
	largest := slices.IndexFunc(usages, func(u proc.Usage) bool { return u.Memory == most })
	return fmt.Sprintf(", and %s has the most, %d MiB", names[largest], most>>20)
}
