package job

import (
	"fmt"
	"syscall"
	"time"
)

// An Event is something that happened to the job.
type Event interface{ event() }

type (
	// Joined: an agent has been admitted.
	Joined struct{ Node Node }
	// Lost: an agent's link broke or fell silent.
	Lost struct {
		Node   int
		Why    string
		Silent bool // so the agent may have been out of reach for a while
	}
	// Checked: a node's check has ended, or was Stopped as it took too long.
	Checked struct {
		Node int
		Exit Exit
	}
	// Exited: a process has ended.
	Exited struct{ Exit Exit }
	// Raised: a rank has begun to print a traceback.
	Raised struct{ Process Process }
	// Needed: somebody waits for a rank that has left.
	Needed struct{ Process Process }
	// Cleared: no process of the role is left under an agent, and all their output is written. Exits brings their
	// last words up to date.
	Cleared struct {
		Role  string
		Node  int
		Exits []Exit
	}
	// Signalled: an agent got a signal. Again is a second Ctrl-C at a terminal.
	Signalled struct {
		Signal syscall.Signal
		Again  bool
	}
	// Failed: the job cannot go on, and a restart would not help.
	Failed struct {
		ExitCode int
		Reason   Reason
		Message  string
	}
	// OutputLost: some output could not be written. The job goes on, but cannot succeed.
	OutputLost struct{ Message string }
	// Hung: a gang has made no progress for the hang timeout.
	Hung struct {
		Role    string
		Verdict Verdict
	}
	// Inspecting: this rank has given up waiting, and the others are being looked at. Inspected follows.
	Inspecting struct{ Process Process }
	// Inspected: that is done.
	Inspected struct {
		Process Process
		Holdup  Holdup
	}
	// Opened: a client wants fresh workers in a pool.
	Opened struct{ Role string }
	// Ready: a worker takes tasks.
	Ready struct{ Process Process }
	// Drained: a pool has no task left that can finish.
	Drained struct{ Role string }
	// Entering: a rank is about to call its recoverable function, and waits for Admit.
	Entering struct{ Process Process }
	// Leaving: the call has ended, and the rank waits for Release. See proto.Leave.
	Leaving struct {
		Process            Process
		Error              string
		Secondary, Restart bool
	}
	// Obstacle: until they all start again, a gang's ranks cannot be replaced one by one.
	Obstacle struct{ Role, Why string }
	// Evict: some of a pool's workers are stuck, and must die in order to be replaced.
	Evict struct {
		Role  string
		Ranks RankSet
	}
	// Repair: a pool's workers are idle, and a client wants the dead ones replaced.
	Repair struct{ Role string }
	// Spawning: ranks add a gang to the job, as lifecycle's PlanSpawn has just described it.
	Spawning struct {
		Role Role
		Plan Plan
	}
	// StopAsked: a client ends the job. With Now, nothing gets time to finish.
	StopAsked struct{ Now bool }
	// Tick: a state machine's deadline has come.
	Tick struct{}
)

// InMPIWorld is an Obstacle.
const InMPIWorld = "the ranks are in an MPI world, which no new process can join"

// Fail is the event for a failure that is no rank's, node's or timeout's.
func Fail(exitCode int, message string) Failed { return Failed{exitCode, ReasonInternal, message} }

func (Joined) event()     {}
func (Lost) event()       {}
func (Checked) event()    {}
func (Exited) event()     {}
func (Raised) event()     {}
func (Needed) event()     {}
func (Cleared) event()    {}
func (Signalled) event()  {}
func (Failed) event()     {}
func (OutputLost) event() {}
func (Hung) event()       {}
func (Inspecting) event() {}
func (Inspected) event()  {}
func (Opened) event()     {}
func (Ready) event()      {}
func (Drained) event()    {}
func (Entering) event()   {}
func (Leaving) event()    {}
func (Obstacle) event()   {}
func (Evict) event()      {}
func (Repair) event()     {}
func (Spawning) event()   {}
func (StopAsked) event()  {}
func (Tick) event()       {}

// An Action is something that the job's state machine wants done.
type Action interface{ action() }

type (
	// Planned: a gang has its shape, or has a new one as nodes have come or gone. Without a Role, it is all gangs'.
	Planned struct {
		Role string
		Plan Plan
	}
	// Start an attempt: push its view to the agents, and give a gang an empty store. With InPlace, some of the last
	// view's processes stay, and the attempt begins only with Resume. Its view may change until then.
	Start struct {
		View    View
		InPlace bool
	}
	// Check has a node run its check, and answer with Checked.
	Check struct {
		Node    int
		Command string
	}
	// StandBy tells a node that it is a spare.
	StandBy struct{ Node int }
	// Interrupt a gang's attempt: whoever waits for another rank fails.
	Interrupt struct {
		Role  string
		Cause Verdict
	}
	// Resume: every rank is there for the attempt that was started in place.
	Resume struct{ Role string }
	// Admit ranks to their recoverable function. With Plain, no recovery can follow.
	Admit struct {
		Role      string
		Ranks     RankSet
		Plain     bool
		Recovered bool // this ends a recovery
	}
	// Release ranks that wait before or after that function. With Again, they are to call it again.
	Release struct {
		Role   string
		Ranks  RankSet
		Again  bool
		Failed bool // the attempt has, so they must not go on as if the function had returned on every rank
	}
	// Died: a pool's worker, the culprit, has, and the others serve on.
	Died struct {
		Role  string
		Cause Verdict
	}
	// Signal a role's processes. If that tells them to end, SIGKILL follows after Grace.
	Signal struct {
		Role   string
		Signal syscall.Signal
		Grace  time.Duration
		Ranks  RankSet `json:",omitempty"` // if set, it is for these alone, and the others run on
	}
	// Dismiss a pool's workers: idle ones leave by themselves, the others get SIGTERM. SIGKILL follows after Grace.
	Dismiss struct {
		Role  string
		Grace time.Duration
	}
	// Clear away what is left of a role's attempt. Its agents answer with Cleared. A verdict will need LastWords.
	Clear struct {
		Role      string
		LastWords bool
	}
	// Hurry: the user's grace is over, so agents wait no longer for slow files and readers.
	Hurry struct{}
	// Gone: release whoever waits for this rank.
	Gone struct{ Exit Exit }
	// Finished: a gang has succeeded, and does not start again.
	Finished struct{ Role string }
	// Removed: a spawned gang has ended, and is no longer one of the job's.
	Removed struct{ Role string }
	// Serving: every worker of a pool is ready.
	Serving struct{ Role string }
	// Broken: a pool takes no tasks until it is opened again.
	Broken struct {
		Role  string
		Cause Verdict
	}
	// Drain: a pool takes no new tasks, and answers with Drained.
	Drain struct{ Role string }
	// Record the verdict of an attempt that did not end the job. A later one for that attempt replaces it.
	Record struct{ Verdict Verdict }
	// Notice for the user.
	Notice struct{ Lines []string }
	// End the job.
	End struct{ Verdict Verdict }
)

func (Planned) action()   {}
func (Start) action()     {}
func (Interrupt) action() {}
func (Check) action()     {}
func (StandBy) action()   {}
func (Resume) action()    {}
func (Admit) action()     {}
func (Release) action()   {}
func (Died) action()      {}
func (Signal) action()    {}
func (Dismiss) action()   {}
func (Clear) action()     {}
func (Hurry) action()     {}
func (Gone) action()      {}
func (Finished) action()  {}
func (Removed) action()   {}
func (Serving) action()   {}
func (Broken) action()    {}
func (Drain) action()     {}
func (Record) action()    {}
func (Notice) action()    {}
func (End) action()       {}

// String leaves the lines out of the debug log, as they may quote a task's data. So do those of Exit and Verdict.
func (Notice) String() string     { return "" }
func (s Spawning) String() string { return s.Role.Name + ", " + s.Plan.String() }
func (c Check) String() string    { return fmt.Sprint("on node ", c.Node) }
func (l Leaving) String() string  { return fmt.Sprintf("%+v, failed: %t", l.Process, l.Error != "") }
