// SPDX-License-Identifier: GPL-2.0-only
/* ib_core, and a process's commands and mappings. */
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>

/* The calling process: its id as the whole machine knows it, and its name. */
u32 glue_caller(u8 *command, size_t size)
{
	strscpy_pad(command, current->group_leader->comm, size);
	return task_tgid_nr(current);
}

struct ib_device *glue_alloc_device(size_t size, struct device *parent)
{
#ifdef HAVE_ib_alloc_device_with_net
	struct ib_device *device = _ib_alloc_device(size, &init_net);
#else
	struct ib_device *device = _ib_alloc_device(size);
#endif

	if (device)
		device->dev.parent = parent;
	dma_set_max_seg_size(parent, SZ_2G);
	return device;
}

/* Zero-extends a short request, and refuses a long one unless the rest is zero. */
int glue_read_request(void *request, size_t size, struct ib_udata *udata)
{
	int ret = copy_struct_from_user(request, size, udata->inbuf, udata->inlen);

	return ret == -E2BIG ? -EOPNOTSUPP : ret;
}

int glue_write_response(struct ib_udata *udata, const void *response, size_t size)
{
	return copy_to_user(udata->outbuf, response, min(size, udata->outlen)) ? -EFAULT : 0;
}

struct ib_ucontext *glue_udata_context(struct ib_udata *udata)
{
	return container_of(udata, struct uverbs_attr_bundle, driver_udata)->context;
}

/* ib_core enters the context in a bundle only when it looks up a handle, which not every method has. */
struct ib_ucontext *glue_bundle_context(struct uverbs_attr_bundle *attrs)
{
	return ib_uverbs_get_ucontext(attrs);
}

struct ib_uobject *glue_attribute_object(struct uverbs_attr_bundle *attrs, u16 id)
{
	return uverbs_attr_get_uobject(attrs, id);
}

void glue_attribute_created(struct uverbs_attr_bundle *attrs, u16 id)
{
	uverbs_finalize_uobj_create(attrs, id);
}

int glue_read_attribute(struct uverbs_attr_bundle *attrs, u16 id, void *value, size_t size)
{
	return _uverbs_copy_from(value, attrs, id, size);
}

int glue_write_attribute(struct uverbs_attr_bundle *attrs, u16 id, const void *value, size_t size)
{
	return uverbs_copy_to(attrs, id, value, size);
}

unsigned long glue_vma_page(struct vm_area_struct *vma)
{
	return vma->vm_pgoff;
}

int glue_map_registers(struct vm_area_struct *vma, struct rdma_user_mmap_entry *entry, u64 addr)
{
	return rdma_user_mmap_io(entry->ucontext, vma, PHYS_PFN(addr), entry->npages * PAGE_SIZE,
				 pgprot_device(vma->vm_page_prot), entry);
}

/*
 * The mapping takes its own reference to each page, so it may outlive the memory's owner. ib_core
 * does not know of it, and so does not revoke it. Without VM_MAYWRITE, mprotect() is refused too.
 */
int glue_map_memory(struct vm_area_struct *vma, void *memory, bool writable)
{
	unsigned long denied = VM_MAYEXEC | (writable ? 0 : VM_MAYWRITE);

	if (!(vma->vm_flags & VM_SHARED) || vma->vm_flags & VM_EXEC)
		return -EINVAL;
	if (!writable && vma->vm_flags & VM_WRITE)
		return -EPERM;
#ifdef HAVE_vm_flags_clear
	vm_flags_clear(vma, denied);
#else
	vma->vm_flags &= ~denied;
#endif
	return remap_vmalloc_range(vma, memory, 0);
}
