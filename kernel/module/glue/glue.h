/* SPDX-License-Identifier: GPL-2.0-only */
/* What the C and Rust halves of the module know of each other, besides helpers.c. */
#ifndef HNS_ROCE_RS_GLUE_H
#define HNS_ROCE_RS_GLUE_H

#include <linux/seq_file.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>

#include "hnae3.h"

/* The Rust functions that C calls. */
struct hns_rs_calls {
	struct hnae3_client_ops client;
	int (*init_instance)(struct hnae3_handle *handle);
	struct ib_mr *(*reg_user_mr)(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access);
	struct ib_mr *(*reg_dma_buf_mr)(struct ib_pd *pd, u64 offset, u64 length, u64 iova, int fd,
					int access, struct ib_udata *udata);
	int (*create_cq)(struct ib_cq *cq, const struct ib_cq_init_attr *attr, struct ib_udata *udata);
	int (*dca_register)(struct uverbs_attr_bundle *attrs);
	int (*dca_deregister)(struct ib_uobject *chunk, enum rdma_remove_reason why);
	int (*dca_shrink)(struct uverbs_attr_bundle *attrs);
	int (*dca_attach)(struct uverbs_attr_bundle *attrs);
	int (*dca_detach)(struct uverbs_attr_bundle *attrs);
	int (*dca_query)(struct uverbs_attr_bundle *attrs);
	int (*dca_identify)(struct uverbs_attr_bundle *attrs);
	int (*dca_release)(struct uverbs_attr_bundle *attrs);
	int (*dca_keep_receives)(struct uverbs_attr_bundle *attrs);
	int (*dca_add_chunk)(struct uverbs_attr_bundle *attrs);
	int (*dca_remove_chunks)(struct uverbs_attr_bundle *attrs);
	int (*dca_attach_from)(struct uverbs_attr_bundle *attrs);
	int (*dca_show)(struct ib_device *device, struct seq_file *file);
	int (*statistics_show)(struct ib_device *device, struct seq_file *file);
	int (*get_parameter)(struct ib_device *device, u32 index, u64 *value);
	int (*set_parameter)(struct ib_device *device, u32 index, u64 value);
	int (*get_gsi_sl)(struct ib_device *device, u64 *value);
	int (*set_gsi_sl)(struct ib_device *device, u64 value);
};

extern const struct hns_rs_calls hns_rs;

/* module.c */
extern const bool glue_core_reports_port_state;
extern bool glue_memory_windows;
extern bool glue_owner_mode;
extern const struct ib_device_ops glue_base_ops;
int glue_init_instance(struct hnae3_handle *handle);
bool glue_hnae3_ops_match(const struct hnae3_ae_ops *ops);

/* debugfs.c */
struct glue_parameter {
	struct ib_device *device;
	u32 index;
};

void glue_debugfs_init(void);
void glue_debugfs_add_alias(void);
void glue_debugfs_exit(void);
struct dentry *glue_create_debugfs(struct ib_device *device);
struct dentry *glue_create_directory(struct dentry *parent, const char *name);
void glue_create_parameter(struct dentry *directory, const char *name, struct glue_parameter *parameter);

/* trace.c */
typedef void glue_tracer(const struct ib_device *device, u32 number, u32 index, const u64 *words, u32 count);
glue_tracer glue_trace_sq_wqe, glue_trace_rq_wqe, glue_trace_srq_wqe;
glue_tracer glue_trace_sq_flush_cqe, glue_trace_rq_flush_cqe, glue_trace_ae_info;
glue_tracer glue_trace_cmdq_req, glue_trace_cmdq_resp, glue_trace_mr;

/* dca.c. The Rust half checks these numbers against its own when it is compiled. */
extern const struct uapi_definition glue_dca_definitions[];

enum glue_dca_object { GLUE_DCA_CHUNK = 0x1000, GLUE_DCA_EXTENSION = 0x1007 };
enum glue_dca_method {
	GLUE_DCA_REG = 0x1000,
	GLUE_DCA_DEREG,
	GLUE_DCA_SHRINK,
	GLUE_DCA_ATTACH,
	GLUE_DCA_DETACH,
	GLUE_DCA_QUERY,
};
enum glue_dca_extension_method {
	GLUE_DCA_IDENTIFY = 0x1000,
	GLUE_DCA_RELEASE,
	GLUE_DCA_KEEP_RECEIVES,
	GLUE_DCA_ADD_CHUNK,
	GLUE_DCA_REMOVE_CHUNKS,
	GLUE_DCA_ATTACH_FROM,
};

/* Each method numbers its attributes upwards from the handle, whether or not it takes one. */
enum glue_dca_attribute { GLUE_DCA_HANDLE = 0x1000 };
enum { GLUE_DCA_REG_LEN = GLUE_DCA_HANDLE + 2, GLUE_DCA_REG_ADDR, GLUE_DCA_REG_KEY };
enum { GLUE_DCA_SHRINK_RESERVE = GLUE_DCA_HANDLE + 1, GLUE_DCA_SHRINK_KEY, GLUE_DCA_SHRINK_CHUNKS };
enum {
	GLUE_DCA_ATTACH_SQ = GLUE_DCA_HANDLE + 1,
	GLUE_DCA_ATTACH_SGE,
	GLUE_DCA_ATTACH_RQ,
	GLUE_DCA_ATTACH_FLAGS,
	GLUE_DCA_ATTACH_PAGES,
	GLUE_DCA_ATTACH_FROM_CHUNK,
};
enum { GLUE_DCA_DETACH_INDEX = GLUE_DCA_HANDLE + 1 };
enum {
	GLUE_DCA_QUERY_PAGE = GLUE_DCA_HANDLE + 1,
	GLUE_DCA_QUERY_KEY,
	GLUE_DCA_QUERY_OFFSET,
	GLUE_DCA_QUERY_PAGES,
};
enum { GLUE_DCA_KEEP_RECEIVES_ADDR = GLUE_DCA_HANDLE + 1 };
enum { GLUE_DCA_RELEASE_INDEX = GLUE_DCA_HANDLE + 1, GLUE_DCA_RELEASE_STOPPED };
enum {
	GLUE_DCA_ADD_CHUNK_LEN = GLUE_DCA_HANDLE + 1,
	GLUE_DCA_ADD_CHUNK_ADDR,
	GLUE_DCA_ADD_CHUNK_KEY,
	GLUE_DCA_ADD_CHUNK_ID,
};
enum { GLUE_DCA_REMOVE_CHUNKS_IDS = GLUE_DCA_HANDLE + 1 };
enum { GLUE_DCA_IDENTIFY_FEATURES = GLUE_DCA_HANDLE + 14, GLUE_DCA_IDENTIFY_SIGNATURE };

/* How many ids GLUE_DCA_REMOVE_CHUNKS_IDS has. */
enum { GLUE_DCA_REMOVE_CHUNKS_MOST = 64 };

#endif
