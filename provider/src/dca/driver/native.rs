//! Our driver, which takes a ring back when we ask, and needs no kernel object for a chunk.

use hns_kernel_abi::dca::{
    ATTR_HANDLE, EXTENSION, NO_CHUNK, add_chunk, attach_from, identify, keep_receives, release,
    remove_chunks,
};

use super::{Attached, Driver, DriverKind, File, Position};
use crate::errno::Result;
use crate::libibverbs::Argument::{Handle, In32, In64, InList, Out32, Out64};
use crate::memory::Pages;

pub struct Native {
    file: File,
    features: u32,
}

impl Native {
    pub fn probe(file: File) -> Option<Self> {
        let (mut signature, mut features) = (0, 0);
        let arguments = [
            (identify::OUT_SIGNATURE, Out64(&mut signature)),
            (identify::OUT_FEATURES, Out32(&mut features)),
        ];
        file.call(EXTENSION, identify::METHOD, arguments).ok()?;
        (signature == identify::SIGNATURE).then_some(Self { file, features })
    }
}

impl Driver for Native {
    fn kind(&self) -> DriverKind {
        DriverKind::Native
    }

    fn file(&self) -> File {
        self.file
    }

    fn add_chunk(&self, pages: Pages, key: usize) -> Result<u32> {
        let mut id = 0;
        let arguments = [
            (add_chunk::LEN, In32(pages.length() as u32)),
            (add_chunk::ADDR, In64(pages.start() as u64)),
            (add_chunk::KEY, In64(key as u64)),
            (add_chunk::OUT_ID, Out32(&mut id)),
        ];
        self.file.call(EXTENSION, add_chunk::METHOD, arguments)?;
        Ok(id)
    }

    fn remove_chunks(&self, ids: &[u32]) -> Result<()> {
        let mut list = [NO_CHUNK; remove_chunks::MOST];
        list[..ids.len()].copy_from_slice(ids);
        let arguments = [(remove_chunks::IDS, InList(&list))];
        self.file.call(EXTENSION, remove_chunks::METHOD, arguments)
    }

    fn attach(&self, qp: u32, position: Position, chunk: Option<u32>) -> Result<Attached> {
        File::attach(qp, position, |[qp, sq, sge, rq, flags, pages]| {
            let chunk = (attach_from::CHUNK, In32(chunk.unwrap_or(NO_CHUNK)));
            let arguments = [qp, sq, sge, rq, flags, pages, chunk];
            self.file.call(EXTENSION, attach_from::METHOD, arguments)
        })
    }

    fn release(&self, qp: u32, head: u32) -> Result<bool> {
        let mut stopped = 0;
        let arguments = [
            (ATTR_HANDLE, Handle(qp)),
            (release::SQ_INDEX, In32(head)),
            (release::OUT_STOPPED, Out32(&mut stopped)),
        ];
        self.file.call(EXTENSION, release::METHOD, arguments)?;
        Ok(stopped == 0)
    }

    fn keeps_receives(&self) -> bool {
        self.features & identify::KEEPS_RECEIVES != 0
    }

    unsafe fn keep_receives(&self, qp: u32, pages: Pages) -> Result<()> {
        let address = In64(pages.start() as u64);
        let arguments = [(ATTR_HANDLE, Handle(qp)), (keep_receives::ADDR, address)];
        self.file.call(EXTENSION, keep_receives::METHOD, arguments)
    }
}
