// What muster is timed beside: an MPI library, and the floor.

#include <stddef.h>

enum operation { BARRIER, ALLREDUCE, AVERAGE, BROADCAST, ALLGATHER, REDUCESCATTER, ALLTOALL };

void start_mpi(void);
void stop_mpi(void);

// Both make so many calls. An operation that works in place has dst equal to src.
void run_mpi(enum operation operation, float *dst, size_t outputs, float *src, size_t inputs, long calls);
void run_floor(float *dst, const float *src, size_t count, long calls);

// slowest returns the largest of the ranks' times.
double slowest(double seconds);
