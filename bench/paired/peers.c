// Times MPI's barrier (size 0) and float32 allreduce as `muster bench` times muster's. Usage: PROGRAM BYTES,BYTES,...
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 7 };
static const double BATCH_SECONDS = 0.01;

static void call(float *data, int count) {
    if (count == 0)
        MPI_Barrier(MPI_COMM_WORLD);
    else
        MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

// Returns the slowest rank's time.
static double batch(float *data, int count, long calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < calls; i++) call(data, count);
    double elapsed = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return elapsed;
}

static void check(float *data, int count, int rank, int size) {
    for (int i = 0; i < count; i++) data[i] = rank + i % 251;
    call(data, count);
    for (int i = 0; i < count; i++) {
        if (data[i] != size * (i % 251) + size * (size - 1) / 2) {
            fprintf(stderr, "element %d on rank %d is wrong\n", i, rank);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (char *bytes; argc > 1 && (bytes = strsep(&argv[1], ","));) {
        int count = atol(bytes) / sizeof(float);
        float *data = aligned_alloc(4096, (count * sizeof(float) / 4096 + 1) * 4096);
        check(data, count, rank, size);
        double means[BATCHES];
        long calls = 1;
        for (int done = 0; done < BATCHES;) {
            double elapsed = batch(data, count, calls);
            if (done == 0 && elapsed < BATCH_SECONDS) {
                calls *= 2;
                continue;
            }
            means[done++] = elapsed * 1e6 / calls;
            check(data, count, rank, size);
        }
        qsort(means, BATCHES, sizeof(double), ascending);
        if (rank == 0) printf("%s %.3f\n", bytes, means[BATCHES / 2]);
        fflush(stdout);
        free(data);
    }
    return MPI_Finalize();
}
