// SPDX-License-Identifier: GPL-2.0-only
//! The DCA ioctls, which `glue/dca.c` declares, and the pools' file in debugfs.
#![allow(unsafe_code)]

use core::fmt;

use bindings as c;
use hns_core::{Context, DcaMem, DcaOffsets, Errno, Qp, Result};
use hns_kernel_abi::dca as abi;

use super::object::Live;
use super::udata::Attributes;
use crate::adapter::Adapter;
use crate::ffi::{check_pointer, ensure};
use crate::linux::Linux;
use crate::linux::heap::KBox;

macro_rules! declared_as {
    ($($ours:expr => $theirs:ident,)*) => {
        const _: () = { $(assert!($ours as u32 == c::$theirs);)* };
    };
}

declared_as! {
    abi::OBJECT => GLUE_DCA_CHUNK,
    abi::ATTR_HANDLE => GLUE_DCA_HANDLE,
    abi::reg::METHOD => GLUE_DCA_REG,
    abi::reg::CURRENT.len => GLUE_DCA_REG_LEN,
    abi::reg::CURRENT.addr => GLUE_DCA_REG_ADDR,
    abi::reg::CURRENT.key => GLUE_DCA_REG_KEY,
    abi::dereg::METHOD => GLUE_DCA_DEREG,
    abi::shrink::METHOD => GLUE_DCA_SHRINK,
    abi::shrink::RESERVED_SIZE => GLUE_DCA_SHRINK_RESERVE,
    abi::shrink::OUT_FREE_KEY => GLUE_DCA_SHRINK_KEY,
    abi::shrink::OUT_FREE_MEMS => GLUE_DCA_SHRINK_CHUNKS,
    abi::attach::METHOD => GLUE_DCA_ATTACH,
    abi::attach::SQ_OFFSET => GLUE_DCA_ATTACH_SQ,
    abi::attach::SGE_OFFSET => GLUE_DCA_ATTACH_SGE,
    abi::attach::RQ_OFFSET => GLUE_DCA_ATTACH_RQ,
    abi::attach::OUT_FLAGS => GLUE_DCA_ATTACH_FLAGS,
    abi::attach::OUT_PAGES => GLUE_DCA_ATTACH_PAGES,
    abi::detach::METHOD => GLUE_DCA_DETACH,
    abi::detach::SQ_INDEX => GLUE_DCA_DETACH_INDEX,
    abi::query::METHOD => GLUE_DCA_QUERY,
    abi::query::PAGE_INDEX => GLUE_DCA_QUERY_PAGE,
    abi::query::OUT_KEY => GLUE_DCA_QUERY_KEY,
    abi::query::OUT_OFFSET => GLUE_DCA_QUERY_OFFSET,
    abi::query::OUT_PAGE_COUNT => GLUE_DCA_QUERY_PAGES,
}

fn context(attributes: Attributes<'_>) -> Result<&Context<Linux>> {
    Ok(&attributes
        .udata()
        .context()
        .ok_or(Errno::EINVAL)?
        .get()
        .context)
}

fn handle(attributes: Attributes<'_>) -> Result<*mut c::ib_uobject> {
    // SAFETY: the bundle is alive.
    let handle = unsafe { c::glue_attribute_object(attributes.as_ptr()?, abi::ATTR_HANDLE) };
    Ok(check_pointer(handle)?.as_ptr())
}

/// # Safety
/// The method's handle is declared as a QP's.
unsafe fn qp(attributes: Attributes<'_>) -> Result<&Qp<Linux>> {
    // SAFETY: ib_core holds the QP during the ioctl.
    unsafe {
        let qp = (*handle(attributes)?).object.cast::<c::ib_qp>();
        // A handle on a shared XRC target is a bare `ib_qp` of ib_core's, with nothing of ours behind it.
        ensure((*qp).real_qp == qp, Errno::EINVAL)?;
        Ok(&Live::linked(qp).ok_or(Errno::EINVAL)?.qp)
    }
}

pub fn register(attributes: Attributes<'_>) -> Result {
    let (ids, handle) = (abi::reg::CURRENT, handle(attributes)?);
    let (addr, len, key) = (
        attributes.get(ids.addr)?,
        attributes.get(ids.len)?,
        attributes.get(ids.key)?,
    );
    let chunk = KBox::new(context(attributes)?.dca_register(&(), addr, len, key)?)?;
    // SAFETY: the handle is new and ours to fill. Whatever happens next, `deregister` gets the chunk.
    unsafe {
        (*handle).object = chunk.into_raw().cast();
        c::glue_attribute_created(attributes.as_ptr()?, abi::ATTR_HANDLE);
    }
    Ok(())
}

pub fn deregister(handle: *mut c::ib_uobject, why: c::rdma_remove_reason) -> Result {
    // SAFETY: `register` filled the handle, which ib_core has locked and will forget if we succeed.
    unsafe {
        let chunk = (*handle).object.cast::<DcaMem<Linux>>();
        // A close cannot be refused; a chunk in use then goes with its last QP.
        if why == c::RDMA_REMOVE_DESTROY {
            (*chunk).deregister()?;
        }
        drop(KBox::from_raw(chunk));
    }
    Ok(())
}

pub fn shrink(attributes: Attributes<'_>) -> Result {
    let shrunk = context(attributes)?.dca_shrink(attributes.get(abi::shrink::RESERVED_SIZE)?)?;
    attributes.put::<u64>(abi::shrink::OUT_FREE_KEY, shrunk.key)?;
    attributes.put::<u32>(abi::shrink::OUT_FREE_MEMS, shrunk.free_chunks)
}

pub fn attach(attributes: Attributes<'_>) -> Result {
    let offsets = DcaOffsets {
        sq: attributes.get(abi::attach::SQ_OFFSET)?,
        sge: attributes.get(abi::attach::SGE_OFFSET)?,
        rq: attributes.get(abi::attach::RQ_OFFSET)?,
    };
    // SAFETY: the method takes a QP.
    unsafe { qp(attributes) }?.dca_attach(offsets, |attached| {
        let flags = if attached.new_pages {
            abi::attach::NEW_BUFFER
        } else {
            0
        };
        attributes.put::<u32>(abi::attach::OUT_FLAGS, flags)?;
        attributes.put::<u32>(abi::attach::OUT_PAGES, attached.pages)
    })
}

pub fn detach(attributes: Attributes<'_>) -> Result {
    // SAFETY: the method takes a QP.
    unsafe { qp(attributes) }?.dca_detach(attributes.get(abi::detach::SQ_INDEX)?)
}

pub fn query(attributes: Attributes<'_>) -> Result {
    // SAFETY: the method takes a QP.
    let run = unsafe { qp(attributes) }?.dca_query(attributes.get(abi::query::PAGE_INDEX)?)?;
    attributes.put::<u64>(abi::query::OUT_KEY, run.key)?;
    attributes.put::<u32>(abi::query::OUT_OFFSET, run.offset)?;
    attributes.put::<u32>(abi::query::OUT_PAGE_COUNT, run.pages)
}

struct SeqFile<'a>(&'a mut c::seq_file);

impl fmt::Write for SeqFile<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the text has that length. If it does not fit, the kernel asks again with more room.
        unsafe { c::seq_write(self.0, text.as_ptr().cast(), text.len()) };
        Ok(())
    }
}

pub fn show(adapter: &Adapter, file: &mut c::seq_file) -> Result {
    adapter
        .driver()
        .dca_report(&mut SeqFile(file))
        .map_err(|_| Errno::EIO)
}
