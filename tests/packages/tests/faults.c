/* Preloaded, this imitates the fault of a card that $FAULT names, in ibv_post_send or ibv_poll_cq. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

static struct ibv_context_ops real;

/* hnsctl knows our provider by this name, in the library that holds post_send. */
const char hnsdv_query_dca;

static int has(const char *fault)
{
	return !strcmp(getenv("FAULT"), fault);
}

/* A request that uses extended SGEs gets the wrong bytes if it follows one that does not. */
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
	static int after_plain;

	for (struct ibv_send_wr *wr = list; wr; wr = wr->next) {
		int gathers = wr->num_sge > 2;
		int is_long = wr->send_flags & IBV_SEND_INLINE && wr->sg_list->length > 32;

		if (after_plain && (has("stale-sge") ? gathers : has("stale-inline") && is_long))
			wr->sg_list->addr++;
		after_plain = !gathers && !is_long;
	}
	return real.post_send(qp, list, bad);
}

/* The fault hits flushed writes of the race, which alone has such a request with a number above 2. */
static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	static struct ibv_wc last;
	static int repeats;

	if (repeats) {
		repeats = 0;
		*wc = last;
		return 1;
	}
	count = real.poll_cq(cq, count, wc);
	if (count != 1 || wc->status != IBV_WC_WR_FLUSH_ERR || wc->wr_id <= 2)
		return count;
	last = *wc;
	repeats = has("repeated-flush");
	if (has("late-success"))
		wc->status = IBV_WC_SUCCESS;
	if (has("skipped-flush"))
		wc->wr_id++;
	return 1;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	__typeof__(ibv_open_device) *open = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
	struct ibv_context *context = open(device);

	if (context) {
		real = context->ops;
		context->ops.post_send = post_send;
		context->ops.poll_cq = poll_cq;
	}
	return context;
}
