//go:build mpi

#include "peers.h"

#include <mpi.h>
#include <stdatomic.h>
#include <string.h>

// A rank announces each call in a cache line of its own. They are 128 bytes apart, since CPUs fetch lines in pairs.
enum { LINES = 64 };
typedef struct {
	_Alignas(128) atomic_long call;
} line;

static int rank, size;
static MPI_Win window;
static line (*lines)[LINES]; // by rank

void start_mpi(void) {
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
}

void stop_mpi(void) {
	if (lines) {
		MPI_Win_free(&window);
	}
	MPI_Finalize();
}

void run_mpi(enum operation operation, float *dst, size_t outputs, float *src, size_t inputs, long calls) {
	MPI_Comm world = MPI_COMM_WORLD;
	for (long i = 0; i < calls; i++) {
		switch (operation) {
		case BARRIER:
			MPI_Barrier(world);
			break;
		case ALLREDUCE:
			MPI_Allreduce(MPI_IN_PLACE, dst, outputs, MPI_FLOAT, MPI_SUM, world);
			break;
		case AVERAGE: // which MPI lacks
			MPI_Allreduce(MPI_IN_PLACE, dst, outputs, MPI_FLOAT, MPI_SUM, world);
			for (size_t j = 0; j < outputs; j++) {
				dst[j] /= size;
			}
			break;
		case BROADCAST:
			MPI_Bcast(dst, outputs, MPI_FLOAT, 0, world);
			break;
		case ALLGATHER:
			MPI_Allgather(src, inputs, MPI_FLOAT, dst, inputs, MPI_FLOAT, world);
			break;
		case REDUCESCATTER:
			MPI_Reduce_scatter_block(src, dst, outputs, MPI_FLOAT, MPI_SUM, world);
			break;
		case ALLTOALL:
			MPI_Alltoall(src, inputs / size, MPI_FLOAT, dst, outputs / size, MPI_FLOAT, world);
			break;
		}
	}
}

static void share_lines(void) {
	MPI_Aint bytes = rank == 0 ? (size * LINES + 1) * sizeof(line) : 0;
	int unit;
	char *memory;
	MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
	memset(memory, 0, bytes);
	MPI_Win_shared_query(window, 0, &bytes, &unit, &memory);
	lines = (void *)(memory + -(size_t)memory % sizeof(line));
	MPI_Barrier(MPI_COMM_WORLD);
}

// The floor is one exchange of cache lines, and one copy of the result within the rank's own memory.
void run_floor(float *dst, const float *src, size_t count, long calls) {
	static long call;
	if (!lines) {
		share_lines();
	}
	for (long i = 0; i < calls; i++) {
		call++;
		atomic_store_explicit(&lines[rank][call % LINES].call, call, memory_order_release);
		if (count > 0) {
			memcpy(dst, src, count * sizeof(float));
		}
		for (int peer = 0; peer < size; peer++) {
			while (peer != rank && atomic_load_explicit(&lines[peer][call % LINES].call, memory_order_acquire) != call) {
			}
		}
	}
}

double slowest(double seconds) {
	MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return seconds;
}
