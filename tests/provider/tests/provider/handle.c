/*
 * Is not linked with libibverbs. Loads each argument in turn, and reaches the verbs through the last
 * one's handle. Says which libraries hold them, and serve the first device.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	void *handle = NULL;

	for (int i = 1; i < argc; i++) {
		handle = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
		if (!handle) {
			fprintf(stderr, "%s\n", dlerror());
			return 1;
		}
	}

	typeof(ibv_get_device_list) *list = dlsym(handle, "ibv_get_device_list");
	typeof(ibv_open_device) *open_device = dlsym(handle, "ibv_open_device");

	if (!list || !open_device) {
		fprintf(stderr, "%s\n", dlerror());
		return 1;
	}

	struct ibv_device **devices = list(NULL);
	struct ibv_context *context = devices && devices[0] ? open_device(devices[0]) : NULL;
	Dl_info verbs, provider;

	if (!context || !dladdr(list, &verbs) || !dladdr(context->ops.post_send, &provider))
		return 1;
	printf("%s\n%s\n", verbs.dli_fname, provider.dli_fname);
	return 0;
}
