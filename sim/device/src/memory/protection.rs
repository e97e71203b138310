//! Access to memory by key.

use hns_hw::Field;
use hns_hw::context::{Mpt, MptState};
use hns_hw::wqe::Sge;

use super::{Stored, Translation};
use crate::Span;
use crate::complaint::Outcome;
use crate::engine::Engine;

/// The MPT entry that `key` names. The key's low byte is only a check.
pub(crate) fn mpt_index(key: u32) -> u32 {
    key >> 8
}

/// What an access needs of its key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Right {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    RemoteAtomic,
}

impl Right {
    fn field(self) -> Option<Field<Mpt>> {
        match self {
            Self::LocalRead => None,
            Self::LocalWrite => Some(Mpt::LW_EN),
            Self::RemoteRead => Some(Mpt::RR_EN),
            Self::RemoteWrite => Some(Mpt::RW_EN),
            Self::RemoteAtomic => Some(Mpt::ATOMIC_EN),
        }
    }

    fn is_local(self) -> bool {
        matches!(self, Self::LocalRead | Self::LocalWrite)
    }
}

/// On whose behalf memory is accessed.
#[derive(Clone, Copy)]
pub(crate) struct Accessor {
    pub qpn: u32,
    pub pd: u64,
}

/// Whether `len` bytes at `address` lie within a region or window.
pub(super) fn covers(mpt: &Mpt, address: u64, len: u64) -> bool {
    let end = address
        .checked_sub(mpt.get(Mpt::VA))
        .and_then(|offset| offset.checked_add(len));
    mpt.is_set(Mpt::PA) || end.is_some_and(|end| end <= mpt.get(Mpt::LEN))
}

impl Engine<'_> {
    /// The entry of `key`, if the key is valid in `pd`.
    pub(super) fn valid_entry(&mut self, key: u32, pd: u64) -> Outcome<Option<Stored<Mpt>>> {
        Ok(self.find::<Mpt>(mpt_index(key))?.filter(|mpt| {
            mpt.get(Mpt::ST) == MptState::VALID.bits()
                && mpt.get(Mpt::LKEY) == key.into()
                && mpt.get(Mpt::PD) == pd
        }))
    }

    /// Where the bytes that `range` names lie, or `None` if the key does not allow the access.
    /// An empty range needs no key.
    pub fn resolve(
        &mut self,
        who: Accessor,
        right: Right,
        range: Sge,
    ) -> Outcome<Option<Vec<Span>>> {
        let (key, address, len) = (
            range.get(Sge::LKEY) as u32,
            range.get(Sge::ADDR),
            range.get(Sge::LEN),
        );
        if len == 0 {
            return Ok(Some(Vec::new()));
        }
        let allowed = |mpt: &Stored<Mpt>| {
            covers(mpt, address, len) && right.field().is_none_or(|field| mpt.is_set(field))
        };
        let Some(mut mpt) = self.valid_entry(key, who.pd)?.filter(allowed) else {
            return Ok(None);
        };
        if mpt.is_set(Mpt::MR_MW) {
            let other_qp = mpt.is_set(Mpt::BQP) && mpt.get(Mpt::MW_BIND_QPN) != who.qpn.into();
            let region = self.valid_entry(mpt.get(Mpt::BOUND_LKEY) as u32, who.pd)?;
            let usable = |region: &Stored<Mpt>| {
                let writable = right == Right::RemoteRead || region.is_set(Mpt::LW_EN);
                region.is_set(Mpt::BIND_EN) && writable && covers(region, address, len)
            };
            match region.filter(usable) {
                Some(region) if !right.is_local() && !other_qp => mpt = region,
                _ => return Ok(None),
            }
        }
        let spans = self.region_spans(&mpt, address, len);
        spans
            .map(Some)
            .map_err(|abort| abort.during(format_args!("key {key:#x}")))
    }

    /// Where the first `len` bytes of a list lie, or `None` if a key does not allow the access.
    pub fn resolve_list(
        &mut self,
        who: Accessor,
        right: Right,
        list: &[Sge],
        mut len: u64,
    ) -> Outcome<Option<Vec<Span>>> {
        let mut spans = Vec::new();
        for sge in list {
            let used = len.min(sge.get(Sge::LEN));
            match self.resolve(who, right, sge.with(Sge::LEN, used))? {
                Some(more) => spans.extend(more),
                None => return Ok(None),
            }
            len -= used;
        }
        Ok(Some(spans))
    }

    fn region_spans(&mut self, mpt: &Mpt, address: u64, len: u64) -> Outcome<Vec<Span>> {
        if mpt.is_set(Mpt::PA) {
            return Ok(vec![Span {
                address,
                len: len as usize,
            }]);
        }
        let buffer = Translation::of_region(mpt);
        let start = mpt.get(Mpt::VA);
        let offset = (address - start).saturating_add(start % (1 << buffer.page_shift));
        let (first, count) = buffer.touched(offset, len);
        let size = mpt.get(Mpt::PBL_SIZE);
        require!(
            first + count <= size,
            Table,
            "the region is longer than its {size} pages"
        );

        // The entry has the first pages itself, so the card does not look them up.
        let inner = [mpt.get(Mpt::PA0), mpt.get(Mpt::PA1)];
        let inner = if mpt.is_set(Mpt::INNER_PA_VLD) {
            &inner[..]
        } else {
            &[]
        };
        let mut pages: Vec<u64> = inner
            .iter()
            .copied()
            .skip(first as usize)
            .take(count as usize)
            .collect();
        let known = pages.len() as u64;
        pages.extend(self.pages(&buffer, first + known, count - known)?);

        let mut spans = Vec::with_capacity(pages.len());
        buffer.lay_out(&pages, offset, len, &mut spans);
        Ok(spans)
    }
}
