// Go's runtime changes settings of the whole process when it starts. This file undoes what the library can do without.

#include <signal.h>
#include <stddef.h>
#include <sys/resource.h>

static struct rlimit open_files;
static struct sigaction broken_pipe;

// The priority puts this before the constructor that starts the runtime.
__attribute__((constructor(101))) static void save_process(void) {
	getrlimit(RLIMIT_NOFILE, &open_files);
	sigaction(SIGPIPE, NULL, &broken_pipe);
}

void restore_process(void) {
	setrlimit(RLIMIT_NOFILE, &open_files);
	// Without Go's handler, a SIGPIPE that is not ignored would reach the program for a write of the library's.
	if (broken_pipe.sa_handler == SIG_IGN) {
		sigaction(SIGPIPE, &broken_pipe, NULL);
	}
}
