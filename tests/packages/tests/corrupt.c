/* Preloaded, this makes our provider, and only ours, change one byte of each message of 4097. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

static struct ibv_context_ops real;
static char *posted;

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	posted = (char *)wr->sg_list->addr;
	return real.post_recv(qp, wr, bad);
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	count = real.poll_cq(cq, count, wc);
	if (count > 0 && wc->opcode == IBV_WC_RECV && wc->byte_len == 4097)
		posted[4000] ^= 1;
	return count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	__typeof__(ibv_open_device) *open = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
	struct ibv_context *context = open(device);
	Dl_info provider;

	if (context && dladdr(context->ops.post_send, &provider) &&
	    dlsym(dlopen(provider.dli_fname, RTLD_NOW | RTLD_NOLOAD), "hnsdv_query_dca")) {
		real = context->ops;
		context->ops.post_recv = post_recv;
		context->ops.poll_cq = poll_cq;
	}
	return context;
}
