package proc

import (
	"os"
	"slices"
	"strings"
	"syscall"
)

// killOrphans kills what one child has left, while the others run on. Its descendants have fallen to the keeper, and
// are known by their process group or by their environment. One that has changed both stays until the keeper finishes.
func (t *processTree) killOrphans(order orphansOrder) {
	t.awaitForks()
	if len(ownChildren()) == len(t.children) { // as usual, and much quicker to see
		return
	}
	table := processTable()
	tree := childrenOf(table)
	for _, p := range table {
		if p.Parent != os.Getpid() || t.children[p.PID] != nil {
			continue
		}
		env, _ := os.ReadFile(file(p.PID, "environ"))
		if p.Group == order.Group || slices.Contains(strings.Split(string(env), "\x00"), order.Variable) {
			for _, pid := range append(tree.below(p.PID), p.PID) {
				syscall.Kill(pid, syscall.SIGKILL)
			}
		}
	}
}
