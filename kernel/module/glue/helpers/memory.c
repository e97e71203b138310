// SPDX-License-Identifier: GPL-2.0-only
/* The heap, DMA memory and pinned pages. */
#include <linux/dma-mapping.h>
#include <linux/iommu.h>
#include <linux/vmalloc.h>
#include <rdma/ib_umem.h>

static gfp_t gfp_for(bool charged)
{
	return (charged ? GFP_KERNEL_ACCOUNT : GFP_KERNEL) | __GFP_NOWARN;
}

void *glue_alloc(size_t size, bool charged)
{
	return kvmalloc(size, gfp_for(charged));
}

void *glue_alloc_mappable(size_t size)
{
	return vmalloc_user(size);
}

/*
 * Unless an IOMMU joins them, several coherent pages come from the CMA area, which no cgroup is charged
 * for. So those are plain pages instead, mapped once and never synchronised, as a process's rings are.
 */
static bool needs_plain_pages(struct device *device, size_t size, bool charged)
{
	struct iommu_domain *domain;

	if (!charged || size <= PAGE_SIZE)
		return false;
	domain = iommu_get_domain_for_dev(device);
	return !domain || !iommu_is_dma_domain(domain);
}

void *glue_alloc_dma(struct device *device, size_t size, bool charged, dma_addr_t *addr)
{
	struct page *pages;

	if (!needs_plain_pages(device, size, charged))
		return dma_alloc_coherent(device, size, addr, gfp_for(charged));

	pages = alloc_pages_node(dev_to_node(device), gfp_for(charged) | __GFP_ZERO | __GFP_RETRY_MAYFAIL,
				 get_order(size));
	if (!pages)
		return NULL;
	*addr = dma_map_page(device, pages, 0, size, DMA_BIDIRECTIONAL);
	if (dma_mapping_error(device, *addr)) {
		__free_pages(pages, get_order(size));
		return NULL;
	}
	return page_address(pages);
}

void glue_free_dma(struct device *device, size_t size, bool charged, void *memory, dma_addr_t addr)
{
	if (needs_plain_pages(device, size, charged)) {
		dma_unmap_page(device, addr, size, DMA_BIDIRECTIONAL);
		free_pages((unsigned long)memory, get_order(size));
	} else {
		dma_free_coherent(device, size, memory, addr);
	}
}

struct ib_umem *glue_pin(struct ib_device *device, unsigned long addr, size_t size, bool writable)
{
#ifdef HAVE_ib_umem_get_va
	return ib_umem_get_va(device, addr, size, writable ? IB_ACCESS_LOCAL_WRITE : 0);
#else
	return ib_umem_get(device, addr, size, writable ? IB_ACCESS_LOCAL_WRITE : 0);
#endif
}

struct ib_umem *glue_pin_dma_buf(struct ib_device *device, int fd, unsigned long offset, size_t size)
{
	struct ib_umem_dmabuf *pinned =
		ib_umem_dmabuf_get_pinned(device, offset, size, fd, IB_ACCESS_LOCAL_WRITE);

	return IS_ERR(pinned) ? ERR_CAST(pinned) : &pinned->umem;
}

/* Both were pinned at the same addresses, and neither is a dma-buf. */
bool glue_same_pages(struct ib_umem *first, struct ib_umem *second)
{
	struct sg_page_iter ours, theirs;

	__sg_page_iter_start(&theirs, second->sgt_append.sgt.sgl, second->sgt_append.sgt.orig_nents, 0);
	for_each_sgtable_page(&first->sgt_append.sgt, &ours, 0) {
		if (!__sg_page_iter_next(&theirs) || sg_page_iter_page(&ours) != sg_page_iter_page(&theirs))
			return false;
		cond_resched();
	}
	return true;
}

/* Reads one mapped entry, and returns the next. */
struct scatterlist *glue_sg_step(struct scatterlist *sg, u64 *addr, u64 *len)
{
	*addr = sg_dma_address(sg);
	*len = sg_dma_len(sg);
	return sg_next(sg);
}

/* The kernel's address of a byte of pinned pages, or NULL beyond them. Not for a dma-buf. */
void *glue_pinned_address(struct ib_umem *umem, size_t offset)
{
	struct scatterlist *sg;
	unsigned int i;

	for_each_sgtable_sg(&umem->sgt_append.sgt, sg, i) {
		if (offset < sg->length)
			return sg_virt(sg) + offset;
		offset -= sg->length;
	}
	return NULL;
}
