// Joins the MPI world and leaves it. With a number of floats and of calls, it prints the seconds of an allreduce too.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static double allreduce(float *data, int count, int calls) {
	MPI_Barrier(MPI_COMM_WORLD);
	double began = MPI_Wtime();
	for (int i = 0; i < calls; i++)
		MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
	return (MPI_Wtime() - began) / calls;
}

int main(int argc, char **argv) {
	MPI_Init(&argc, &argv);
	if (argc == 3) {
		int rank, count = atoi(argv[1]), calls = atoi(argv[2]);
		float *data = calloc(count, sizeof *data);
		allreduce(data, count, calls / 10);
		double seconds = allreduce(data, count, calls);
		MPI_Comm_rank(MPI_COMM_WORLD, &rank);
		if (rank == 0)
			printf("%g\n", seconds);
		free(data);
	}
	return MPI_Finalize();
}
