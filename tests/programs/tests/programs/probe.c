/* Preloaded into unmodified programs, to say whose post_send each context got. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	/* RTLD_NEXT misses a libibverbs that came in with a plug-in, and the name misses one that is renamed. */
	__typeof__(ibv_open_device) *real = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1") ?:
		dlvsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), "ibv_open_device", "IBVERBS_1.1");
	struct ibv_context *context = real(device);
	Dl_info provider, verbs;

	if (context && dladdr(context->ops.post_send, &provider) && dladdr(real, &verbs))
		fprintf(stderr, "\nprobe\t%s\t%s\n", provider.dli_fname, verbs.dli_fname);
	return context;
}
