/* Says which library serves the first device, and what upstream's three hnsdv calls give. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "hnsdv.h"

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
	Dl_info library;

	if (!context || !dladdr(context->ops.post_send, &library))
		return 1;

	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_send_sge = 1 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = ibv_alloc_pd(context),
	};
	struct hnsdv_qp_init_attr extra = { 0 };
	struct hnsdv_context features;

	printf("%s supported=%d query=%d qp=%d\n", library.dli_fname, hnsdv_is_supported(devices[0]),
	       hnsdv_query_device(context, &features), !!hnsdv_create_qp(context, &attr, &extra));
	return 0;
}
