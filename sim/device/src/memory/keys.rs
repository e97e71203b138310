//! Changes to keys that work requests make: binding, fast registration and invalidation.
//!
//! Each returns whether the rules allowed it, and otherwise changes nothing.

use hns_hw::context::{Mpt, MptState};
use hns_hw::wqe::{BindSegment, FrmrSegment, RcWqe};

use super::protection::covers;
use super::{Accessor, Stored, mpt_index};
use crate::engine::Engine;
use crate::violation::Outcome;

/// The most pages that a fast registration maps.
const MAX_FAST_PAGES: u64 = 512;

fn is_free(mpt: &Mpt) -> bool {
    mpt.get(Mpt::ST) == MptState::FREE.bits()
}

impl Engine<'_> {
    /// The entry that `key` indexes, if it belongs to `who`'s PD.
    fn own_entry(&mut self, who: Accessor, key: u64) -> Outcome<Option<Stored<Mpt>>> {
        Ok(self
            .find_live::<Mpt>(mpt_index(key as u32))?
            .filter(|mpt| mpt.get(Mpt::PD) == who.pd))
    }

    pub fn bind_window(
        &mut self,
        who: Accessor,
        wqe: &RcWqe,
        segment: BindSegment,
    ) -> Outcome<bool> {
        let key = wqe.get(RcWqe::INV_KEY_IMMTDATA);
        let (address, len) = (wqe.get(RcWqe::VA), wqe.get(RcWqe::RANGE_LEN));
        let type_2 = segment.is_set(BindSegment::MW_TYPE);
        let bindable = |mpt: &Stored<Mpt>| {
            mpt.is_set(Mpt::MR_MW) && mpt.is_set(Mpt::BQP) == type_2 && (!type_2 || is_free(mpt))
        };
        let Some(mut window) = self.own_entry(who, key)?.filter(bindable) else {
            return Ok(false);
        };
        // Binding no bytes unbinds a window of type 1, and is an error for type 2.
        if len == 0 && type_2 {
            return Ok(false);
        }
        if len > 0 {
            let writes =
                segment.is_set(BindSegment::MW_RW_EN) || segment.is_set(BindSegment::MW_RA_EN);
            let region = self.valid_entry(wqe.get(RcWqe::RKEY) as u32, who.pd)?;
            if !region.is_some_and(|region| {
                region.is_set(Mpt::BIND_EN)
                    && covers(&region, address, len)
                    && (!writes || region.is_set(Mpt::LW_EN))
            }) {
                return Ok(false);
            }
        }
        window.set(
            Mpt::ST,
            if len > 0 {
                MptState::VALID
            } else {
                MptState::FREE
            },
        );
        window.set(Mpt::LKEY, key);
        window.set(Mpt::BOUND_LKEY, wqe.get(RcWqe::RKEY));
        window.set(Mpt::MW_BIND_QPN, who.qpn);
        window.set(Mpt::VA, address);
        window.set(Mpt::LEN, len);
        window.set(Mpt::RR_EN, segment.get(BindSegment::MW_RR_EN));
        window.set(Mpt::RW_EN, segment.get(BindSegment::MW_RW_EN));
        window.set(Mpt::ATOMIC_EN, segment.get(BindSegment::MW_RA_EN));
        self.store(&window)?;
        Ok(true)
    }

    pub fn register_fast(
        &mut self,
        who: Accessor,
        wqe: &RcWqe,
        segment: FrmrSegment,
    ) -> Outcome<bool> {
        let unused = [
            FrmrSegment::BLK_MODE,
            FrmrSegment::BLOCK_SIZE,
            FrmrSegment::ZBVA,
        ];
        require!(
            !unused.iter().any(|&field| segment.is_set(field)),
            Wqe,
            "block mode or zero-based addressing in {segment:?}"
        );
        let table = wqe.get(RcWqe::PBL_BA);
        require!(
            Mpt::PBL_BA.holds(table),
            Wqe,
            "the page table at {table:#x} is not aligned"
        );

        let key = wqe.get(RcWqe::RKEY);
        let pages = segment.get(FrmrSegment::PBL_SIZE);
        let fillable =
            |mpt: &Stored<Mpt>| mpt.is_set(Mpt::FRE) && is_free(mpt) && pages <= MAX_FAST_PAGES;
        let Some(mut region) = self.own_entry(who, key)?.filter(fillable) else {
            return Ok(false);
        };
        region.set(Mpt::ST, MptState::VALID);
        region.set(Mpt::LKEY, key);
        region.set(Mpt::VA, wqe.get(RcWqe::VA));
        region.set(Mpt::LEN, wqe.get(RcWqe::RANGE_LEN));
        region.set(Mpt::PBL_BA, table);
        for (to, from) in [
            (Mpt::PBL_SIZE, FrmrSegment::PBL_SIZE),
            (Mpt::PBL_BUF_PG_SZ, FrmrSegment::PBL_BUF_PG_SZ),
            (Mpt::BIND_EN, FrmrSegment::BIND_EN),
            (Mpt::ATOMIC_EN, FrmrSegment::ATOMIC),
            (Mpt::RR_EN, FrmrSegment::RR),
            (Mpt::RW_EN, FrmrSegment::RW),
            (Mpt::LW_EN, FrmrSegment::LW),
        ] {
            region.set(to, segment.get(from));
        }
        self.store(&region)?;
        Ok(true)
    }

    /// A peer's invalidation. It may touch no window of type 1, nor one of type 2 that another QP has bound.
    pub fn invalidate(&mut self, who: Accessor, key: u32) -> Outcome<bool> {
        let allowed = |mpt: &Stored<Mpt>| {
            let is_own_window = mpt.is_set(Mpt::BQP)
                && (is_free(mpt) || mpt.get(Mpt::MW_BIND_QPN) == who.qpn.into());
            mpt.is_set(Mpt::R_INV_EN)
                && (!mpt.is_set(Mpt::MR_MW) || is_own_window)
                && mpt.get(Mpt::LKEY) == key.into()
        };
        let Some(mut mpt) = self.own_entry(who, key.into())?.filter(allowed) else {
            return Ok(false);
        };
        mpt.set(Mpt::ST, MptState::FREE);
        self.store(&mpt)?;
        Ok(true)
    }
}
