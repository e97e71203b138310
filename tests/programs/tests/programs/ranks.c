/* Sends checked messages of growing size from one MPI rank to the other. */
#include <mpi.h>
#include <stdio.h>

enum { MOST = 200000 };

int main(int count, char **arguments)
{
	static int words[MOST];
	int rank;

	MPI_Init(&count, &arguments);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int length = 1; length <= MOST; length *= 7) {
		for (int i = 0; i < length; i++)
			words[i] = rank ? -1 : i ^ length;
		MPI_Bcast(words, length, MPI_INT, 0, MPI_COMM_WORLD);
		for (int i = 0; i < length; i++)
			if (words[i] != (i ^ length))
				return 1;
	}
	puts("all arrived");
	return MPI_Finalize();
}
