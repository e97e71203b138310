/* Usage: marked NAME HNSCTL. Maps a marker of that name, and has hnsctl inspect this process. */
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	char pid[16];
	int status;

	snprintf(pid, sizeof(pid), "%d", getpid());
	prctl(PR_SET_PTRACER, getpid());
	if (argc != 3 || mmap(NULL, 1, PROT_NONE, MAP_SHARED, memfd_create(argv[1], 0), 0) == MAP_FAILED)
		return 2;
	if (fork() == 0)
		_exit(execl(argv[2], argv[2], "inspect", pid, NULL));
	return wait(&status) > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : 2;
}
