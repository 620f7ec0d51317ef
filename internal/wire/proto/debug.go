package proto

import "github.com/muster/muster/internal/wire"

// A process at a breakpoint opens a connection of its own, and closes it when it continues. The leader joins that to a
// debugger: `muster debug`, or a driver that has a terminal.
func init() { wire.Register(Debug{}, Debugging{}, Prompt{}, Answer{}, StopCommand{}, Resumed{}) }

type (
	// Debug makes the client the debugger of a Rank that is at a breakpoint, or with job.Nobody of the only one. The
	// reply is Debugging. With Tasks it has none, and the client gets the breakpoints in the tasks that it submits.
	Debug struct {
		Role  string `json:",omitempty"` // if the job has several, else the only one that has a breakpoint
		Rank  int
		Tasks bool
	}
	Debugging struct {
		Role string
		Rank int
	}

	// Prompt has pdb's output as its body. From a rank it is a request, whose reply is OK, with a line of input if it
	// asks for that. A debugger gets it with a Number, and sends an Answer.
	Prompt struct {
		Where  string // file:line
		Input  bool
		Number uint64
	}
	// Answer has the line as its body, which is empty for the end of input. Decline leaves the breakpoint to others.
	Answer struct {
		Number  uint64
		Decline bool
	}
	// StopCommand, from a debugger, interrupts the command that pdb is running.
	StopCommand struct{}
	// Resumed tells a debugger that its rank has left the breakpoint, or that it has Exited.
	Resumed struct{ Exited bool }
)
