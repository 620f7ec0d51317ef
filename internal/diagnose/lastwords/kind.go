package lastwords

import (
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/internal/lazy"
)

// Kind says whose trouble an error tells of.
type Kind int

const (
	Own    Kind = iota // the process's own, as far as its words show
	Victim             // it lost a peer
	Waiter             // it gave up waiting for a peer
)

// wordings decide the Kind: the first row that matches wins. They are in lower case, and # is any number.
var wordings = []struct {
	kind Kind
	// generic phrases are what any program may say, of a download for instance. They count only in a library's error.
	generic bool
	phrases []string
}{
	// muster goes on to say what befell the peer, which is not this process's trouble.
	{Victim, false, []string{"lost rank #, which", "lost rank #, as", "lost node #", "and this rank is being stopped"}},
	// A library that fails for a local reason often adds that it could not reach a peer.
	{Own, false, []string{
		"too many open files", "out of memory", "cannot allocate memory", "no space left on device", "no buffer space",
		"address already in use", "cannot assign requested address", "failed to listen", "failed to bind",
		"rank # failed locally", "cuda error", "cuda failure", "hip error", "watchdog got stuck", "watchdog hang",
	}},
	{Victim, false, []string{
		"lost rank #",                                                            // muster
		"connection closed by peer [", "runtimeerror: connection closed by peer", // gloo
		"connection closed by remote peer",                            // NCCL
		"peer process has unexpectedly disconnected", "mpi_err_proc_", // Open MPI
		"pmi_barrier", "process_vm_readv failed (errno #)", // MPICH
	}},
	{Victim, true, []string{
		"connection closed", "connection reset", "connection was likely closed", "broken pipe", "socket closed",
		"socket unexpectedly closed", "read from socket failed", "process failed", "process failure",
	}},
	{Waiter, false, []string{
		// muster
		"rank # timed out waiting for rank", "rank # ran out of time", "not reached the barrier", `nobody has set "`,
		"of # has not joined", "of # have not joined", "no answer from the job's leader", "timeout: the call is still in progress",
		// gloo
		"timed out waiting #ms for", "application timeout caused pair closure", "failed to pass monitoredbarrier", "timeout self_rank",
		// torch's store
		"wait timeout after #ms", "seconds waiting for clients", "client socket has timed out", "in store based barrier",
		"runtimeerror: socket timeout",
		// NCCL. Every rank gets the dump signal, also the one that the others waited for.
		"collective operation timeout", "nccl operation timed out", "aborting process on rank # due to timeout",
		"collective timeout from this local rank", "work timed out during finalize", "nccl timeout in:",
	}},
	{Waiter, true, []string{"wait timeout", "socket timeout", "connect timeout", "timed out waiting", "timed out connecting", "operation timed out after # ms"}},
	// These cover timeouts too, so they come last.
	{Victim, false, []string{
		"connectfullmesh failed", "successfully reached monitoredbarrier", "distnetworkerror", "diststoreerror",
		"ncclremoteerror", "retrieving nccluniqueid from",
	}},
	{Victim, true, []string{"remote process exited", "connection refused"}},
}

// A communication library's error has one of libraryNames in its message, or one of libraryPaths in its innermost frame.
var (
	libraryNames = []string{"gloo", "c#d", "torch.distributed", "tcpstore", "nccl", "mpi_", "mpid", "mpich", "mpi#py", "mca_btl"}
	libraryPaths = []string{"torch/distributed/", "mpi4py/"}
)

var number = lazy.Regexp(`\d+`)

// classify judges the lines of one message. It also reports whether any of their wording is known.
func classify(message []string, frame string) (kind Kind, recognized bool) {
	text := number().ReplaceAllLiteralString(strings.ToLower(strings.Join(message, "\n")), "#")
	library := containsAny(text, libraryNames...) || containsAny(frame, libraryPaths...)
	for _, row := range wordings {
		if (library || !row.generic) && containsAny(text, row.phrases...) {
			return row.kind, true
		}
	}
	return Own, false
}

// classifyEach judges lines that may have nothing to do with each other. The last whose wording is known decides.
func classifyEach(lines []string) Kind {
	for _, line := range slices.Backward(lines) {
		if kind, recognized := classify([]string{line}, ""); recognized {
			return kind
		}
	}
	return Own
}

// goesOn reports whether a message that begins with this line has its substance in later ones.
func goesOn(line string) bool {
	return strings.HasSuffix(line, ":") || containsAny(line, "NCCL", "nccl", "monitoredBarrier")
}

// aboutConnection reports whether an error may be one that a library caught in order to raise its own.
func aboutConnection(line string) bool {
	return containsAny(strings.ToLower(line), "timeout", "timed out", "connection", "broken pipe")
}

const (
	rankList = `(\d+(?:(?:-|, ?)\d+)*)`
	maxRanks = 1 << 20 // of a job
)

var awaitedRanks = lazy.Regexp(`timed out waiting for ranks? ` + rankList + `|[Rr]anks? ` + rankList +
	`(?: and \d+ more)? (?:ha(?:s|ve) not reached the barrier|of \d+ ha(?:s|ve) not joined)`)

// Awaited returns the ranks that a Waiter's last words name as missing, in order, or nil. Only muster's own messages count:
// gloo's number the ranks within a process group, and do not say which.
func Awaited(tail string) []int {
	words := summarize(tail)
	match := awaitedRanks().FindStringSubmatch(strings.Join(words.lines, "\n"))
	if words.kind != Waiter || match == nil {
		return nil
	}
	var ranks []int
	for span := range strings.SplitSeq(match[1]+match[2], ",") {
		low, high, _ := strings.Cut(strings.TrimSpace(span), "-")
		first, _ := strconv.Atoi(low)
		last, _ := strconv.Atoi(high)
		for rank := first; rank <= max(first, last) && rank < maxRanks && len(ranks) < maxRanks; rank++ {
			ranks = append(ranks, rank)
		}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}

// Mismatch reports whether gloo has ended a process because a peer sent more than its collective had room for.
func Mismatch(tail string) bool { return strings.Contains(tail, "op.preamble.length <= op.nbytes") }

var abortLine = lazy.Regexp(`application called MPI_Abort\(.*, (-?\d+)\) - process `)

// Aborted returns the code of an MPI_Abort that MPICH has carried out by itself, as it does for a communicator of one.
func Aborted(tail string) (code int, found bool) {
	match := abortLine().FindStringSubmatch(tail)
	if match == nil {
		return 0, false
	}
	code, _ = strconv.Atoi(match[1])
	return code, true
}
