//! The uverbs ioctl, for the driver's own methods, which libibverbs has no function for.

use std::ffi::c_int;
use std::ptr;

use hns_kernel_abi::hns::DRIVER_ID;
use hns_kernel_abi::uverbs::ioctl::{Attr, IoctlHdr, RDMA_VERBS_IOCTL, flag};

use super::Library;
use crate::errno::{Errno, Result};
use crate::os::uncancellable;

/// An attribute's value, or the place for it.
pub enum Argument<'a> {
    Handle(u32),
    NewHandle(&'a mut u32),
    In32(u32),
    In64(u64),
    /// More than 8 bytes, which the kernel reads through a pointer.
    InList(&'a [u32]),
    Out32(&'a mut u32),
    Out64(&'a mut u64),
}

impl Argument<'_> {
    fn attribute(&mut self, attr_id: u16) -> Attr {
        let (length, data) = match self {
            Self::Handle(handle) => (0, u64::from(*handle)),
            Self::NewHandle(_) => (0, 0),
            Self::In32(value) => (size_of::<u32>(), u64::from(*value)),
            Self::In64(value) => (size_of::<u64>(), *value),
            Self::InList(list) => (size_of_val(*list), list.as_ptr() as u64),
            Self::Out32(place) => (size_of::<u32>(), ptr::from_mut(*place) as u64),
            Self::Out64(place) => (size_of::<u64>(), ptr::from_mut(*place) as u64),
        };
        Attr {
            attr_id,
            len: length as u16,
            flags: flag::MANDATORY,
            attr_data: 0,
            data,
        }
    }
}

#[repr(C)]
struct Call<const N: usize> {
    header: IoctlHdr,
    attributes: [Attr; N],
}

impl Library {
    /// Calls a method with attributes that are all mandatory.
    ///
    /// # Safety
    ///
    /// The method writes nowhere but to the outputs among `arguments`.
    pub unsafe fn ioctl<const N: usize>(
        &self,
        fd: c_int,
        object_id: u16,
        method_id: u16,
        mut arguments: [(u16, Argument<'_>); N],
    ) -> Result<()> {
        let mut call = Call {
            header: IoctlHdr {
                length: size_of::<Call<N>>() as u16,
                object_id,
                method_id,
                num_attrs: N as u16,
                driver_id: DRIVER_ID,
                ..IoctlHdr::default()
            },
            attributes: arguments
                .each_mut()
                .map(|(id, argument)| argument.attribute(*id)),
        };
        // SAFETY: the kernel writes only to `call` and to the outputs, which `arguments` borrows.
        let ioctl = || unsafe { (self.ioctl)(fd, RDMA_VERBS_IOCTL.into(), (&raw mut call).cast()) };
        Errno::check(uncancellable(ioctl))?;
        for ((_, argument), attribute) in arguments.iter_mut().zip(&call.attributes) {
            if let Argument::NewHandle(handle) = argument {
                **handle = attribute.data as u32;
            }
        }
        Ok(())
    }
}
