//! The driver's own ioctl methods, for dynamic context attachment.

use hns_core::{DcaOffsets, Result};
use hns_kernel_abi::dca::{ATTR_HANDLE, attach, dereg, detach, query, reg, shrink};
use zerocopy::IntoBytes;

use super::qp::Qp;
use crate::platform::Native;
use crate::uverbs::Call;
use crate::uverbs::ioctl::{Attributes, Method};

type Chunk = hns_core::DcaMem<Native>;

pub fn find(call: &Call, method: u16) -> Option<Method> {
    use reg::{CURRENT, EARLY};
    let known = |attributes, run| {
        Some(Method {
            attributes,
            has_payload: false,
            run,
        })
    };
    match method {
        _ if !call.driver().attr().has_dca => None,
        reg::METHOD if call.uverbs.dialect.early_dca_ids => known(
            &[ATTR_HANDLE, EARLY.len, EARLY.addr, EARLY.key],
            |call, it| register(call, it, EARLY),
        ),
        reg::METHOD => known(
            &[ATTR_HANDLE, CURRENT.len, CURRENT.addr, CURRENT.key],
            |call, it| register(call, it, CURRENT),
        ),
        dereg::METHOD => known(&[ATTR_HANDLE], deregister),
        shrink::METHOD => known(
            &[
                ATTR_HANDLE,
                shrink::RESERVED_SIZE,
                shrink::OUT_FREE_KEY,
                shrink::OUT_FREE_MEMS,
            ],
            shrink_pool,
        ),
        attach::METHOD => {
            use attach::*;
            known(
                &[
                    ATTR_HANDLE,
                    SQ_OFFSET,
                    SGE_OFFSET,
                    RQ_OFFSET,
                    OUT_FLAGS,
                    OUT_PAGES,
                ],
                attach_ring,
            )
        }
        detach::METHOD => known(&[ATTR_HANDLE, detach::SQ_INDEX], detach_ring),
        query::METHOD => {
            use query::*;
            known(
                &[ATTR_HANDLE, PAGE_INDEX, OUT_KEY, OUT_OFFSET, OUT_PAGE_COUNT],
                query_ring,
            )
        }
        _ => None,
    }
}

fn register(call: &mut Call, attributes: &mut Attributes, ids: reg::Dialect) -> Result {
    let (address, len, key) = (
        attributes.integer(ids.addr)?,
        attributes.integer(ids.len)?,
        attributes.integer(ids.key)?,
    );
    let chunk: Chunk = call.context()?.dca_register(call.task, address, len, key)?;
    attributes.set_handle(ATTR_HANDLE, call.create(chunk))
}

fn deregister(call: &mut Call, attributes: &mut Attributes) -> Result {
    let handle = attributes.handle(ATTR_HANDLE)?;
    let chunk = call.handles().write::<Chunk>(handle)?;
    chunk.deregister()?;
    call.handles().forget(handle);
    Ok(())
}

fn shrink_pool(call: &mut Call, attributes: &mut Attributes) -> Result {
    let _any_chunk = call
        .handles()
        .write::<Chunk>(attributes.handle(ATTR_HANDLE)?)?;
    let key = attributes.output_for::<u64>(shrink::OUT_FREE_KEY)?;
    let count = attributes.output_for::<u32>(shrink::OUT_FREE_MEMS)?;
    let shrunk = call
        .context()?
        .dca_shrink(attributes.integer(shrink::RESERVED_SIZE)?)?;
    call.reply(key, shrunk.key.as_bytes())?;
    call.reply(count, shrunk.free_chunks.as_bytes())
}

fn attach_ring(call: &mut Call, attributes: &mut Attributes) -> Result {
    let handle = call
        .handles()
        .write::<Qp>(attributes.handle(ATTR_HANDLE)?)?;
    let offsets = DcaOffsets {
        sq: attributes.integer(attach::SQ_OFFSET)?,
        sge: attributes.integer(attach::SGE_OFFSET)?,
        rq: attributes.integer(attach::RQ_OFFSET)?,
    };
    let flags = attributes.output_for::<u32>(attach::OUT_FLAGS)?;
    let pages = attributes.output_for::<u32>(attach::OUT_PAGES)?;
    handle.shared.qp.dca_attach(offsets, |attached| {
        call.reply(
            flags,
            if attached.new_pages {
                attach::NEW_BUFFER
            } else {
                0
            }
            .as_bytes(),
        )?;
        call.reply(pages, attached.pages.as_bytes())
    })
}

fn detach_ring(call: &mut Call, attributes: &mut Attributes) -> Result {
    let handle = call
        .handles()
        .write::<Qp>(attributes.handle(ATTR_HANDLE)?)?;
    handle
        .shared
        .qp
        .dca_detach(attributes.integer(detach::SQ_INDEX)?)
}

fn query_ring(call: &mut Call, attributes: &mut Attributes) -> Result {
    let handle = call.handles().read::<Qp>(attributes.handle(ATTR_HANDLE)?)?;
    let run = handle
        .shared
        .qp
        .dca_query(attributes.integer(query::PAGE_INDEX)?)?;
    attributes.put(call, query::OUT_KEY, run.key)?;
    attributes.put(call, query::OUT_OFFSET, run.offset)?;
    attributes.put(call, query::OUT_PAGE_COUNT, run.pages)
}
