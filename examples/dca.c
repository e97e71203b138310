// SPDX-License-Identifier: GPL-2.0-only OR Linux-OpenIB
/*
 * Many QPs share a few send rings, through DCA. Each is connected to itself and writes in turn.
 *
 *     cc dca.c -o dca $(pkg-config --cflags --libs hns-rs)
 *     hns-sim -- ./dca
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/hnsdv.h>

/* GID 3 is RoCE v2 over the port's first IPv4 address. */
enum { QPS = 100, DEPTH = 256, PORT = 1, GID_INDEX = 3 };

static struct {
	uint64_t sent[QPS], received[QPS];
} data;

static void check(int error, const char *what)
{
	if (error) {
		fprintf(stderr, "%s: %s\n", what, strerror(error));
		exit(EXIT_FAILURE);
	}
}

static void *made(void *object, const char *what)
{
	check(object ? 0 : errno, what);
	return object;
}

static struct ibv_context *open_with_pool(void)
{
	struct hnsdv_context_attr attr = { .flags = HNSDV_CONTEXT_FLAGS_DCA };
	struct ibv_device **list = made(ibv_get_device_list(NULL), "ibv_get_device_list");
	struct ibv_device **device = list;
	struct hnsdv_dca_counters counters;
	struct ibv_context *context;

	while (*device && !hnsdv_is_supported(*device))
		device++;
	check(*device ? 0 : ENODEV, "looking for an hns device");
	context = made(hnsdv_open_device(*device, &attr), "hnsdv_open_device");
	ibv_free_device_list(list);

	/* Without DCA everything else would work too, with a ring for each QP. */
	check(hnsdv_query_dca(context, &counters, sizeof(counters)), "DCA");
	return context;
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	/* Only a QP with no receive queue of its own can give its ring back. Use an SRQ to receive. */
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct hnsdv_qp_init_attr borrow = {
		.comp_mask = HNSDV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = HNSDV_QP_CREATE_ENABLE_DCA_MODE,
	};

	return made(hnsdv_create_qp(pd->context, &attr, &borrow), "hnsdv_create_qp");
}

static void move(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
	attr->qp_state = state;
	check(ibv_modify_qp(qp, attr, IBV_QP_STATE | mask), "ibv_modify_qp");
}

static void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = PORT, .grh = { .sgid_index = GID_INDEX, .hop_limit = 1 } },
		.timeout = 14,
		.retry_cnt = 7,
	};

	check(ibv_query_gid(qp->context, PORT, GID_INDEX, &attr.ah_attr.grh.dgid) ? EINVAL : 0, "ibv_query_gid");
	move(qp, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	move(qp, &attr, IBV_QPS_RTR,
	     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
	     IBV_QP_MIN_RNR_TIMER);
	move(qp, &attr, IBV_QPS_RTS,
	     IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

/* Posting borrows a ring. Polling the last completion lets it go to the next QP that needs one. */
static void write_word(struct ibv_qp *qp, struct ibv_mr *mr, int index)
{
	struct ibv_sge sge = { (uintptr_t)&data.sent[index], sizeof(data.sent[index]), mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)&data.received[index], mr->rkey },
	};
	struct ibv_wc wc;
	int polled;

	data.sent[index] = qp->qp_num;
	check(ibv_post_send(qp, &wr, &bad), "ibv_post_send");
	do
		polled = ibv_poll_cq(qp->send_cq, 1, &wc);
	while (polled == 0);
	check(polled == 1 && wc.status == IBV_WC_SUCCESS && data.received[index] == qp->qp_num ? 0 : EIO,
	      "the write");
}

int main(void)
{
	struct ibv_context *context = open_with_pool();
	struct ibv_pd *pd = made(ibv_alloc_pd(context), "ibv_alloc_pd");
	struct ibv_cq *cq = made(ibv_create_cq(context, DEPTH, NULL, NULL, 0), "ibv_create_cq");
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *mr = made(ibv_reg_mr(pd, &data, sizeof(data), access), "ibv_reg_mr");
	struct hnsdv_dca_counters counters;
	struct ibv_qp *qps[QPS];

	for (int i = 0; i < QPS; i++) {
		qps[i] = create_qp(pd, cq);
		connect_to_itself(qps[i]);
		write_word(qps[i], mr, i);
	}
	check(hnsdv_query_dca(context, &counters, sizeof(counters)), "hnsdv_query_dca");
	printf("%" PRIu64 " rings were lent from a pool of %" PRIu64 " KiB\n", counters.attaches,
	       counters.pool_size / 1024);

	for (int i = 0; i < QPS; i++)
		check(ibv_destroy_qp(qps[i]), "ibv_destroy_qp");
	check(ibv_dereg_mr(mr), "ibv_dereg_mr");
	check(ibv_destroy_cq(cq), "ibv_destroy_cq");
	check(ibv_dealloc_pd(pd), "ibv_dealloc_pd");
	return ibv_close_device(context) ? EXIT_FAILURE : EXIT_SUCCESS;
}
