// The C interface to muster's collectives. It ships with the Python package, and changes in step with it.
//
// A string that a function returns is JSON, and is the caller's to free(). An error is an object with Kind, Message,
// Rank, ExitCode and Ranks, as in the agent's protocol. No function may be called in a child forked after loading.

#ifndef MUSTER_H
#define MUSTER_H

#include <stdint.h>

enum muster_verb {
	MUSTER_BARRIER,
	MUSTER_BROADCAST,
	MUSTER_REDUCE,
	MUSTER_ALL_REDUCE,
	MUSTER_ALL_GATHER,
	MUSTER_GATHER,
	MUSTER_SCATTER,
	MUSTER_REDUCE_SCATTER,
	MUSTER_ALL_TO_ALL,
	MUSTER_SPLIT, // dst has the color and the key, as int64_t, and src the name by which to look up the result
	MUSTER_SEND,
	MUSTER_RECV,
	MUSTER_RECV_ANY, // src gets the sender, as int64_t; it can only be started

	// These take the number of a started call as their tag, and no group.
	MUSTER_WAIT, // gives its error, or JSON's null if it is still in progress after timeout, which may be 0
	MUSTER_FREE, // forgets it, once it has ended; a wait for it then gives no error
};

typedef struct {
	void *data;
	int64_t size; // in bytes
} muster_buffer;

typedef struct muster_call {
	int verb;
	int group;                            // a Handle from muster_control
	int element, op;                      // as package reduce numbers them
	int peer;                             // the root, or the other side of a message
	int64_t tag;                          // of a message
	muster_buffer dst, src;               // a call that has one buffer takes dst, even if it only reads it
	muster_buffer dst_counts, src_counts; // of int64_t, or empty for equal blocks
	double timeout;                       // in seconds; infinity for none

	// If not 0, the call is only started, under this number. Its buffers must stay until it has ended.
	int64_t request;

	// If set, a call that lasts asks this now and then, and gives up once it is not 0.
	int (*interrupted)(struct muster_call *);

	struct { // the library's own; zero at the start
		int64_t began, asked;
		int checked, over;
	} state;
} muster_call;

// muster_run makes a call, and returns its error or NULL.
char *muster_run(muster_call *call);

// muster_control joins or leaves the job, and makes or finds groups. control.go has the request and the reply.
char *muster_control(char *request);

// muster_task tells that a pool's task begins on this rank, or with 0 that it has ended.
void muster_task(uint64_t number);

#endif
