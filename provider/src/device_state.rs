//! Whether the device is still in service.
//!
//! A device that is reset or removed never comes back to this context. It goes in two steps.
//!
//! 1. It is *stopped* once the kernel's reset page has changed. No doorbell is rung from then on,
//!    since one during a reset can hang HIP08. Requests are still accepted.
//! 2. It is *gone* once the kernel has taken it from the context, which `IBV_EVENT_DEVICE_FATAL` or
//!    EIO shows. Only then has it finished with the requests' buffers, so only then do the CQs flush
//!    what is outstanding.
//!
//! A kernel without the page shows only the second step. A reset that is given up shows only the first,
//! and the second is then assumed after a time.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use hns_kernel_abi::hns::ResetState;
use hns_kernel_abi::registry;

use crate::abi::{DeviceAttr, IbvContext};
use crate::errno::{Errno, Result};
use crate::heap::{Owned, Ref, try_box};
use crate::libibverbs::Library;
use crate::memory::Mapping;
use crate::os::{milliseconds, page_size, pause};

/// The milliseconds between two queries to a kernel that has given no sign of trouble.
const INTERVAL: u64 = 1000;
/// The milliseconds after which a stopped device counts as gone. The NIC driver tries a reset for up to
/// 210 s, and tells nobody when it gives up.
const RESET_TIMEOUT: u64 = 240_000;
/// For how many milliseconds a command that has failed in a removal waits for the reset page to change.
const PAGE_TIMEOUT: u64 = 1000;
const NEVER: u64 = u64::MAX;

pub struct DeviceState {
    library: &'static Library,
    verbs: Ref<IbvContext>,
    page: Option<Mapping>,
    /// Takes the place of the page's first word, if there is no page.
    own_word: AtomicU64,
    /// What the first word holds until the device is stopped.
    running: u64,
    is_gone: AtomicBool,
    /// When the kernel may next be asked, and when the device was first seen stopped, in milliseconds.
    next_query: AtomicU64,
    stopped_at: AtomicU64,
}

/// What a queue keeps of its context's [`DeviceState`], to check before each doorbell.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ResetWatch {
    word: Ref<AtomicU64>,
    running: u64,
}

impl ResetWatch {
    #[inline(always)]
    pub fn is_stopped(&self) -> bool {
        self.word.load(Relaxed) != self.running
    }

    /// Whether the device stops before it goes. Otherwise only [`DeviceState::is_gone`] notices that.
    #[inline(always)]
    pub fn gives_warning(&self) -> bool {
        self.running == ResetState::READY.word()
    }
}

impl DeviceState {
    /// `key` is the reset page's place in the file `fd`, or 0 if the kernel has none.
    pub fn open(
        library: &'static Library,
        verbs: Ref<IbvContext>,
        fd: c_int,
        key: u64,
    ) -> Result<Owned<Self>> {
        let page = (key != 0).then(|| Mapping::read_only(fd, key, page_size()));
        let page = page.transpose()?;
        // Not every kernel sets `hw_ready`. A reset that has begun already must show as a change.
        let first_word = |page: &Mapping| page.shared_words()[0].load(Relaxed);
        let running = page.as_ref().map_or(0, first_word) & ResetState::READY.word();
        let device_state = try_box(Self {
            library,
            verbs,
            page,
            own_word: AtomicU64::new(0),
            running,
            is_gone: AtomicBool::new(false),
            next_query: AtomicU64::new(0),
            stopped_at: AtomicU64::new(NEVER),
        })?;
        Ok(device_state.into())
    }

    fn word(&self) -> &AtomicU64 {
        (self.page.as_ref()).map_or(&self.own_word, |page| &page.shared_words()[0])
    }

    pub fn watch(this: Ref<Self>) -> ResetWatch {
        ResetWatch {
            word: this.map(Self::word),
            running: this.running,
        }
    }

    pub fn describe(&self, listing: &registry::Context) {
        listing.reset_word.set(self.word().as_ptr().addr() as u64);
        listing.starts_ready.set((self.running != 0).into());
    }

    pub fn is_stopped(&self) -> bool {
        self.is_gone.load(Relaxed) || self.word().load(Relaxed) != self.running
    }

    /// Notes that the kernel has taken the device from the context.
    pub fn mark_gone(&self) {
        if self.is_gone.swap(true, Relaxed) {
            return;
        }
        // The queues check only the reset page, and the fatal event can come before the kernel changes that.
        match &self.page {
            Some(page) => page.replace_first_word(!self.running),
            None => self.own_word.store(!self.running, Relaxed),
        }
    }

    /// Whether the device is gone. Unless the page rules that out, this asks the kernel: each time while
    /// the device is stopped, and otherwise once a second.
    pub fn is_gone(&self) -> bool {
        if !self.is_gone.load(Relaxed) && !self.page_says_ready() {
            let now = milliseconds();
            let has_gone = if self.is_stopped() {
                let stopped_for = now.saturating_sub(self.stopped_at.fetch_min(now, Relaxed));
                stopped_for >= RESET_TIMEOUT || self.is_disassociated()
            } else {
                let claim = |due| (now >= due).then_some(now + INTERVAL);
                let is_due = self.next_query.fetch_update(Relaxed, Relaxed, claim);
                is_due.is_ok() && self.is_disassociated()
            };
            if has_gone {
                self.mark_gone();
            }
        }
        self.is_gone.load(Relaxed)
    }

    /// Whether a command has failed with `errno` because the device is out of service.
    pub fn is_cause_of(&self, errno: Errno) -> bool {
        if errno == Errno::EIO && !self.is_stopped() && self.is_disassociated() {
            // A removal refuses commands first, and changes the page once it has stopped the QPs.
            let deadline = milliseconds() + PAGE_TIMEOUT;
            while self.page_says_ready() && milliseconds() < deadline {
                pause(Duration::from_millis(1));
            }
            self.mark_gone();
        }
        self.is_stopped()
    }

    /// Once the page has left READY it never reads so again, not even after the kernel has revoked it.
    fn page_says_ready(&self) -> bool {
        self.word().load(Relaxed) == ResetState::READY.word()
    }

    /// Whether ib_core has cut the context off. The hns drivers answer from memory, so EIO is never theirs.
    #[cold]
    fn is_disassociated(&self) -> bool {
        let (mut attr, size) = (DeviceAttr::default(), size_of::<DeviceAttr>());
        // SAFETY: the context is open while its `DeviceState` exists, and `attr` has `size` bytes.
        let answer = unsafe {
            (self.library).query_device(&self.verbs, std::ptr::null_mut(), &raw mut attr, size)
        };
        answer == Err(Errno::EIO)
    }
}
