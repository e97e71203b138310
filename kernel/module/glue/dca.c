// SPDX-License-Identifier: GPL-2.0-only
/* Declares the DCA ioctls, whose tables only the kernel's macros can build. */
#include <rdma/uverbs_std_types.h>
#include <rdma/uverbs_types.h>

#define UVERBS_MODULE_NAME hns_roce_rs
#include <rdma/uverbs_named_ioctl.h>

#include "glue.h"

#define IN(id, type) UVERBS_ATTR_PTR_IN(id, UVERBS_ATTR_TYPE(type), UA_MANDATORY)
#define OUT(id, type) UVERBS_ATTR_PTR_OUT(id, UVERBS_ATTR_TYPE(type), UA_MANDATORY)
#define HANDLE(object, access) UVERBS_ATTR_IDR(GLUE_DCA_HANDLE, object, access, UA_MANDATORY)

#define METHOD(id, handler, ...)                                        \
	static int UVERBS_HANDLER(id)(struct uverbs_attr_bundle *attrs) \
	{                                                               \
		return hns_rs.handler(attrs);                           \
	}                                                               \
	DECLARE_UVERBS_NAMED_METHOD(id, __VA_ARGS__)

METHOD(GLUE_DCA_REG, dca_register,
       HANDLE(GLUE_DCA_CHUNK, UVERBS_ACCESS_NEW),
       IN(GLUE_DCA_REG_LEN, u32), IN(GLUE_DCA_REG_ADDR, u64), IN(GLUE_DCA_REG_KEY, u64));

DECLARE_UVERBS_NAMED_METHOD_DESTROY(GLUE_DCA_DEREG, HANDLE(GLUE_DCA_CHUNK, UVERBS_ACCESS_DESTROY));

/* The driver has its own locks. Write access would only make a second thread fail with EBUSY. */
METHOD(GLUE_DCA_SHRINK, dca_shrink,
       HANDLE(GLUE_DCA_CHUNK, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_SHRINK_RESERVE, u64),
       OUT(GLUE_DCA_SHRINK_KEY, u64), OUT(GLUE_DCA_SHRINK_CHUNKS, u32));

METHOD(GLUE_DCA_ATTACH, dca_attach,
       HANDLE(UVERBS_OBJECT_QP, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_ATTACH_SQ, u32), IN(GLUE_DCA_ATTACH_SGE, u32), IN(GLUE_DCA_ATTACH_RQ, u32),
       OUT(GLUE_DCA_ATTACH_FLAGS, u32), OUT(GLUE_DCA_ATTACH_PAGES, u32));

METHOD(GLUE_DCA_DETACH, dca_detach,
       HANDLE(UVERBS_OBJECT_QP, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_DETACH_INDEX, u32));

METHOD(GLUE_DCA_QUERY, dca_query,
       HANDLE(UVERBS_OBJECT_QP, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_QUERY_PAGE, u32),
       OUT(GLUE_DCA_QUERY_KEY, u64), OUT(GLUE_DCA_QUERY_OFFSET, u32), OUT(GLUE_DCA_QUERY_PAGES, u32));

METHOD(GLUE_DCA_IDENTIFY, dca_identify,
       OUT(GLUE_DCA_IDENTIFY_SIGNATURE, u64), OUT(GLUE_DCA_IDENTIFY_FEATURES, u32));

METHOD(GLUE_DCA_RELEASE, dca_release,
       HANDLE(UVERBS_OBJECT_QP, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_RELEASE_INDEX, u32), OUT(GLUE_DCA_RELEASE_STOPPED, u32));

METHOD(GLUE_DCA_KEEP_RECEIVES, dca_keep_receives,
       HANDLE(UVERBS_OBJECT_QP, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_KEEP_RECEIVES_ADDR, u64));

METHOD(GLUE_DCA_ADD_CHUNK, dca_add_chunk,
       IN(GLUE_DCA_ADD_CHUNK_LEN, u32), IN(GLUE_DCA_ADD_CHUNK_ADDR, u64), IN(GLUE_DCA_ADD_CHUNK_KEY, u64),
       OUT(GLUE_DCA_ADD_CHUNK_ID, u32));

METHOD(GLUE_DCA_REMOVE_CHUNKS, dca_remove_chunks,
       IN(GLUE_DCA_REMOVE_CHUNKS_IDS, u32[GLUE_DCA_REMOVE_CHUNKS_MOST]));

METHOD(GLUE_DCA_ATTACH_FROM, dca_attach_from,
       HANDLE(UVERBS_OBJECT_QP, UVERBS_ACCESS_READ),
       IN(GLUE_DCA_ATTACH_SQ, u32), IN(GLUE_DCA_ATTACH_SGE, u32), IN(GLUE_DCA_ATTACH_RQ, u32),
       OUT(GLUE_DCA_ATTACH_FLAGS, u32), OUT(GLUE_DCA_ATTACH_PAGES, u32),
       IN(GLUE_DCA_ATTACH_FROM_CHUNK, u32));

static int destroy_chunk(struct ib_uobject *chunk, enum rdma_remove_reason why,
			 struct uverbs_attr_bundle *attrs)
{
	return hns_rs.dca_deregister(chunk, why);
}

DECLARE_UVERBS_NAMED_OBJECT(GLUE_DCA_CHUNK, UVERBS_TYPE_ALLOC_IDR(destroy_chunk),
			    &UVERBS_METHOD(GLUE_DCA_REG), &UVERBS_METHOD(GLUE_DCA_DEREG),
			    &UVERBS_METHOD(GLUE_DCA_SHRINK), &UVERBS_METHOD(GLUE_DCA_ATTACH),
			    &UVERBS_METHOD(GLUE_DCA_DETACH), &UVERBS_METHOD(GLUE_DCA_QUERY));

DECLARE_UVERBS_GLOBAL_METHODS(GLUE_DCA_EXTENSION, &UVERBS_METHOD(GLUE_DCA_IDENTIFY),
			      &UVERBS_METHOD(GLUE_DCA_RELEASE), &UVERBS_METHOD(GLUE_DCA_KEEP_RECEIVES),
			      &UVERBS_METHOD(GLUE_DCA_ADD_CHUNK), &UVERBS_METHOD(GLUE_DCA_REMOVE_CHUNKS),
			      &UVERBS_METHOD(GLUE_DCA_ATTACH_FROM));

const struct uapi_definition glue_dca_definitions[] = {
	UAPI_DEF_CHAIN_OBJ_TREE_NAMED(GLUE_DCA_CHUNK),
	UAPI_DEF_CHAIN_OBJ_TREE_NAMED(GLUE_DCA_EXTENSION),
	{},
};
