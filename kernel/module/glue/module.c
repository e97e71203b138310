// SPDX-License-Identifier: GPL-2.0-only
/* Loading and unloading, and the tables that name this module as their owner. */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/module.h>

#include "glue.h"

#define STOCK_DRIVER "hns_roce_hw_v2"

bool glue_memory_windows;
module_param_named(memory_windows, glue_memory_windows, bool, 0444);
MODULE_PARM_DESC(memory_windows, "Offer memory windows, which the vendor has withdrawn");

bool glue_owner_mode = true;
module_param_named(owner_mode, glue_owner_mode, bool, 0444);
MODULE_PARM_DESC(owner_mode, "Have HIP09 find requests by their owner bits where its firmware asks (default: on)");

#ifdef HAVE_ib_dispatch_port_state_event
const bool glue_core_reports_port_state = true;
#else
const bool glue_core_reports_port_state;
#endif

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
#ifdef HAVE_ib_dmah
				 struct ib_dmah *dmah, /* NULL: we have no alloc_dmah */
#endif
				 struct ib_udata *udata)
{
	return hns_rs.reg_user_mr(pd, start, length, iova, access);
}

static struct ib_mr *reg_dma_buf_mr(struct ib_pd *pd, u64 offset, u64 length, u64 iova, int fd, int access,
#ifdef HAVE_ib_dmah
				    struct ib_dmah *dmah,
#endif
#ifdef HAVE_reg_user_mr_dmabuf_bundle
				    struct uverbs_attr_bundle *attrs)
#else
				    struct ib_udata *udata)
#endif
{
#ifdef HAVE_reg_user_mr_dmabuf_bundle
	struct ib_udata *udata = attrs ? &attrs->driver_udata : NULL;
#endif

	return hns_rs.reg_dma_buf_mr(pd, offset, length, iova, fd, access, udata);
}

#ifdef HAVE_create_cq_bundle
static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr, struct uverbs_attr_bundle *attrs)
{
	return hns_rs.create_cq(cq, attr, attrs ? &attrs->driver_udata : NULL);
}
#else
static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr, struct ib_udata *udata)
{
	return hns_rs.create_cq(cq, attr, udata);
}
#endif

const struct ib_device_ops glue_base_ops = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_HNS,
	.uverbs_abi_ver = 1,
	/* As the stock driver has it, so that the same providers match by PCI id. */
	.uverbs_no_driver_id_binding = 1,
	.reg_user_mr = reg_user_mr,
	.reg_user_mr_dmabuf = reg_dma_buf_mr,
	.create_cq = create_cq,
};

static bool is_called(const void *function, const char *name)
{
	char symbol[80];

	snprintf(symbol, sizeof(symbol), "%ps", function);
	return !IS_ENABLED(CONFIG_KALLSYMS) || strstr(symbol, name);
}

/* hnae3.h is no stable interface, and a copy from another kernel would have us call the wrong slots. */
bool glue_hnae3_ops_match(const struct hnae3_ae_ops *ops)
{
	if (is_called(ops->get_cmdq_stat, "_get_cmdq_stat") &&
	    (!ops->get_dscp_prio || is_called(ops->get_dscp_prio, "_get_dscp_prio")))
		return true;
	pr_err("built with another kernel's hnae3.h: rebuild with the source of this one\n");
	return false;
}

struct probe {
	struct work_struct work;
	struct hnae3_handle *handle;
	int status;
};

static void run_probe(struct work_struct *work)
{
	struct probe *probe = container_of(work, struct probe, work);

	probe->status = hns_rs.init_instance(probe->handle);
}

/*
 * A worker has an empty stack, where a rescan of the bus has used 3 KiB. And the device's memory is
 * then not charged to the cgroup of whoever loads the module.
 */
int glue_init_instance(struct hnae3_handle *handle)
{
	struct probe probe = { .handle = handle };

	INIT_WORK_ONSTACK(&probe.work, run_probe);
	queue_work(system_long_wq, &probe.work);
	flush_work(&probe.work);
	destroy_work_on_stack(&probe.work);
	return probe.status;
}

/* Beside us the stock driver would load and do nothing, then corrupt hnae3's list as it unloads. */
static int refuse_stock_driver(struct notifier_block *block, unsigned long state, void *data)
{
	const struct module *module = data;

	if (state != MODULE_STATE_COMING || strcmp(module->name, STOCK_DRIVER))
		return NOTIFY_DONE;
	pr_err(STOCK_DRIVER " cannot be loaded beside " KBUILD_MODNAME "\n");
	return notifier_from_errno(-EBUSY);
}

static struct notifier_block module_notifier = { .notifier_call = refuse_stock_driver };

static struct hnae3_client client = {
	.name = "hns_roce_rs",
	.type = HNAE3_CLIENT_ROCE,
	.ops = &hns_rs.client,
	.node = LIST_HEAD_INIT(client.node),
};

static int __init hns_roce_rs_init(void)
{
	int ret = register_module_notifier(&module_notifier);

	if (ret)
		return ret;
	glue_debugfs_init();

	ret = hnae3_register_client(&client);
	/* hnae3 takes one RoCE client. It reports success to a second, but leaves it off its list. */
	if (!ret && list_empty(&client.node)) {
		pr_err("another RoCE driver holds the hns3 devices: unload " STOCK_DRIVER " first\n");
		ret = -EBUSY;
	}
	if (ret) {
		glue_debugfs_exit();
		unregister_module_notifier(&module_notifier);
		return ret;
	}
	glue_debugfs_add_alias();
	return 0;
}
module_init(hns_roce_rs_init);

static void __exit hns_roce_rs_exit(void)
{
	hnae3_unregister_client(&client);
	glue_debugfs_exit();
	unregister_module_notifier(&module_notifier);
}
module_exit(hns_roce_rs_exit);

MODULE_DESCRIPTION("HiSilicon HIP08 and HIP09 RoCE driver, in Rust");
MODULE_LICENSE("GPL");
