//! The page that tells processes when to stop ringing doorbells. One that rings during a reset can
//! hang HIP08, and older kernels cannot revoke the doorbell pages in time.

use core::sync::atomic::{Ordering, fence};

use hns_kernel_abi::hns::ResetState;

use crate::Result;
use crate::platform::{Platform, SharedMemory};

/// One system page that starts with a [`ResetState`]. Processes must not be able to write to it.
#[doc(alias = "hns_roce_v2_get_reset_page")]
pub struct ResetPage<P: Platform>(P::Shared);

impl<P: Platform> ResetPage<P> {
    /// Makes one that says [`ResetState::READY`]. Sleeps.
    pub fn new(platform: &P) -> Result<Self> {
        let page = Self(platform.alloc_shared(1 << platform.page_shift())?);
        page.set(ResetState::READY);
        Ok(page)
    }

    /// Changes both fields in one store, which every CPU sees before what the caller does next.
    pub fn set(&self, state: ResetState) {
        self.0.words()[0].store(state.word(), Ordering::Release);
        fence(Ordering::SeqCst);
    }

    /// The page, for processes to map.
    pub fn memory(&self) -> &P::Shared {
        &self.0
    }
}
