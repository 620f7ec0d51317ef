package proto

import (
	"syscall"
	"time"

	"github.com/muster/muster/internal/job"
	"github.com/muster/muster/internal/wire"
)

// Tasks, items and results are bodies that only drivers and workers decode.
func init() {
	wire.Register(
		Open{}, Pool{}, Stage{}, Submit{}, Withdraw{}, BufferFull{}, Blocking{},
		Enlist{}, Task{}, Overlap{}, Redirect{}, Result{}, Item{}, Output{}, TaskOver{},
	)
}

// MaxTasks of one driver may be unfinished. Clients make a fast submitter wait well before that.
const MaxTasks = 4096

// These are the messages that are wire.Bulky.
func (Stage) Bulky()  {}
func (Submit) Bulky() {}
func (Queue) Bulky()  {}
func (Task) Bulky()   {}
func (Result) Bulky() {}
func (Item) Bulky()   {}
func (Output) Bulky() {}

// What a driver asks.
type (
	// Open replies with a Pool once the workers are ready. If there are none, or with Restart, it starts them.
	Open struct {
		Worker  job.Command // its Env is added to the agent's
		Runtime string      // tasks cross only between equal runtimes
		Size    int         // 0 for any
		Restart bool
		Repair  bool `json:",omitempty"` // only the dead are replaced
	}
	Pool struct {
		Size       int
		EnvIgnored bool        // the workers were there already, with other variables
		Replaced   job.RankSet `json:",omitempty"` // by a Repair
	}
	// Stage precedes a Submit with the same Call, once for each of its ranks, to give each a body of its own.
	Stage struct{}
	// Submit queues a task. Each of its ranks answers with a Result, unless an Error ends the call first.
	Submit struct {
		Name    string
		Ranks   job.RankSet   `json:",omitempty"` // nil for all
		Timeout time.Duration `json:",omitempty"`
		Gather  bool          `json:",omitempty"` // the driver waits for all results, so they may come together
		Any     bool          `json:",omitempty"` // only one of the ranks runs it: the first that is free
	}
	// Withdraw takes a task back, and is refused if a rank may have begun it.
	Withdraw struct{ Task uint64 }
	// BufferFull answers Blocking: the stream is not being read, so the tasks behind it are to fail. It has no reply.
	BufferFull struct{ Task uint64 }
)

// Blocking tells a driver that tasks, of any driver, wait behind its stream. It is to acknowledge the items that it
// has without waiting for their reader, or else to send BufferFull.
type Blocking struct{ Task uint64 }

// What a worker hears and says. Between a worker and the leader, a task goes by its number in the pool's one order.
type (
	// Enlist makes this connection the one on which the rank takes tasks. It has no reply. On StackSignal, if
	// that is set, the worker writes its stacks to the pipe that comes with this frame.
	Enlist struct {
		Runtime     string
		StackSignal syscall.Signal
	}
	// Task has its number as Call.
	Task struct {
		Driver uint64
		Beside bool `json:",omitempty"` // other tasks overlap, so the worker is to Redirect its output
	}
	// Overlap says that the task which its Call names goes on beside later ones. It has no reply.
	Overlap struct{}
	// Redirect has the agent send what the rank prints from now on to this driver.
	Redirect struct{ Driver uint64 }
	// Result ends a rank's part in the task that its Call names.
	Result struct {
		Rank  int
		Error string `json:",omitempty"` // with the traceback; the body is then the error itself
		Kind  Kind   `json:",omitempty"` // if the error is muster's own word that another rank is gone or has failed
	}
	// TaskOver tells a watcher that a task has failed on Rank, or that it is to be interrupted.
	TaskOver struct {
		Task      uint64
		Rank      int
		Interrupt bool
		Died      bool `json:",omitempty"` // Rank has, so waits in other libraries must be ended too
		Why       string
	}
)

// What the leader passes on to a driver. These are requests too: the driver answers OK when it has room for more,
// so a slow one slows the workers.
type (
	// Item is one value from a task that streams. For the driver, Task is the Call of its Submit.
	Item struct {
		Task uint64
		Rank int
	}
	// Output is labelled text that tasks printed. Without any, it tells that an unfinished line will not go on.
	Output struct {
		Driver uint64 `json:",omitempty"`
		Source uint64 `json:",omitempty"` // the agent keeps lines apart only within one of these
		Stderr bool
	}
)
