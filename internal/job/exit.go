package job

import (
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Exit is all that an agent knows of how a process ended.
type Exit struct {
	Process
	Host   string `json:",omitempty"` // filled in by the leader
	PID    int
	Code   int
	Signal syscall.Signal `json:",omitempty"`
	Ran    time.Duration

	// Ago is how long before this report its trouble began: its last traceback if Raised, else its end. It is a
	// span, because two hosts' clocks cannot be compared.
	Ago         time.Duration
	Raised      bool   `json:",omitempty"` // its stderr ends with a traceback
	Stopped     bool   `json:",omitempty"` // muster had told it to end
	Lost        bool   `json:",omitempty"` // its agent is gone, and nothing else is known
	Hung        bool   `json:",omitempty"` // the others waited for it until the hang timeout, and it had not ended
	OutOfMemory bool   `json:",omitempty"`
	Aborted     bool   `json:",omitempty"` // it called MPI_Abort, with Code
	Unfinalized bool   `json:",omitempty"` // it called MPI_Init, but not MPI_Finalize
	Tail        string `json:",omitempty"` // the end of its stderr
}

// Status is the exit status as a shell shows it.
func (e Exit) Status() int {
	switch {
	case e.Lost:
		return ExitInternal
	case e.Signal != 0:
		return 128 + int(e.Signal)
	}
	return e.Code
}

// Failed reports whether the status is not 0.
func (e Exit) Failed() bool { return e.Status() != 0 }

// How completes a sentence that begins with the process's name.
func (e Exit) How() string {
	switch {
	case e.Lost:
		return "was lost"
	case e.Aborted:
		return fmt.Sprintf("called MPI_Abort with status %d", e.Code)
	case e.OutOfMemory && e.Signal != 0:
		return "ran out of memory and was killed by SIGKILL"
	case e.OutOfMemory:
		return fmt.Sprintf("ran out of memory and exited with status %d", e.Code)
	case e.Signal != 0:
		return "was killed by " + SignalName(e.Signal)
	}
	return fmt.Sprintf("exited with status %d", e.Code)
}

func (e Exit) String() string { return fmt.Sprintf("%+v, pid %d, %s", e.Process, e.PID, e.How()) }

// Departure tells a process that waits for this one why it waits in vain.
func (e Exit) Departure() string { return fmt.Sprintf("lost rank %d, which %s", e.Rank, e.Fate()) }

// Fate completes "the rank", for those who needed it.
func (e Exit) Fate() string {
	switch {
	case e.Lost:
		return "died or was cut off"
	case e.PID == 0: // not our child, so it has no status
		return "has left"
	}
	return e.How()
}

// SignalName is a signal's usual name, such as SIGTERM.
func SignalName(signal syscall.Signal) string {
	if name := unix.SignalName(signal); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", signal)
}
