//! The open device: its attributes, its provider and its asynchronous events.

use std::ffi::OsStr;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_sys::*;

use super::{Owned, check, dv, extended, handle, readable, zeroed};
use crate::{Errno, EventKind, Result, eventually};

/// hns devices have one port.
pub(super) const PORT: u8 = 1;
const HISILICON: u32 = 0x19e5;
const HIP08_VERSION: u32 = 0x100;

unsafe extern "C" {
    /// What verbs.h's inline `ibv_query_gid_ex` calls.
    fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        size: usize,
    ) -> i32;
}

/// How sends are posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostApi {
    /// `ibv_post_send`.
    List,
    /// `ibv_wr_*`.
    Builder,
}

/// How completions are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollApi {
    /// `ibv_poll_cq`.
    Array,
    /// `ibv_start_poll`.
    Iterator,
}

/// The interfaces that the queues of a context use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Api {
    /// For sends.
    pub post: PostApi,
    /// For completions.
    pub poll: PollApi,
}

impl Api {
    /// `ibv_post_send` and `ibv_poll_cq`.
    pub const CLASSIC: Self = Self {
        post: PostApi::List,
        poll: PollApi::Array,
    };
    /// `ibv_wr_*` and `ibv_start_poll`.
    pub const EXTENDED: Self = Self {
        post: PostApi::Builder,
        poll: PollApi::Iterator,
    };
}

/// Whose code drives a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// This project's.
    Rust,
    /// Any other, which for an hns device means the C libhns.
    System,
}

/// An asynchronous event, already acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// To which QP, CQ or SRQ: the address that its `raw()` gives.
    pub object: usize,
}

/// An open hns device.
#[derive(Clone)]
pub struct Context {
    owned: Arc<Owned<ibv_context>>,
    api: Api,
    gid: Gid,
}
handle!(Context, ibv_context);

#[derive(Clone, Copy, Default)]
struct Gid {
    index: u8,
    bytes: [u8; 16],
}

impl Context {
    /// Opens the first HiSilicon device, whatever udev has called it.
    pub fn open(api: Api) -> Result<Self> {
        // SAFETY: the device comes from the list that `open_by` holds.
        Self::open_by(api, |device| unsafe { ibv_open_device(device) })
    }

    /// Opens the second HiSilicon device.
    pub fn open_second(api: Api) -> Result<Self> {
        // SAFETY: both devices are alive: one is this context's, and `open_by` holds the other.
        unsafe {
            let first = Self::open(api)?;
            let is_first = |device| device == (*first.raw()).device;
            Self::open_by(api, |device| {
                if is_first(device) {
                    null_mut()
                } else {
                    ibv_open_device(device)
                }
            })
        }
    }

    /// `ibv_get_device_list`, for the libraries that it loads.
    pub fn load_providers() {
        // SAFETY: the count is optional, and the list is freed only if there is one.
        unsafe {
            let list = ibv_get_device_list(null_mut());
            assert!(!list.is_null(), "{:?}", super::last_errno());
            ibv_free_device_list(list);
        }
    }

    pub(super) fn open_by(
        api: Api,
        open: impl Fn(*mut ibv_device) -> *mut ibv_context,
    ) -> Result<Self> {
        let mut count = 0;
        // SAFETY: the list has `count` entries, and is freed only below.
        let list = unsafe { ibv_get_device_list(&mut count) };
        if list.is_null() {
            return Err(super::last_errno());
        }
        let mut found = Err(Errno::ENODEV);
        // SAFETY: the list is not null, and has `count` entries.
        let mut devices = unsafe { std::slice::from_raw_parts(list, count as usize) }.to_vec();
        // The kernel lists a card that has been reset after the others.
        // SAFETY: the list holds each device.
        devices.sort_by_key(|&device| unsafe { (*device).name });
        for device in devices {
            found = Owned::create(|| open(device), ibv_close_device, Vec::new())
                .and_then(|owned| Self::identify(owned, api));
            if found.is_ok() {
                break;
            }
        }
        // SAFETY: open contexts hold their own reference to the device.
        unsafe { ibv_free_device_list(list) };
        found
    }

    fn identify(owned: Arc<Owned<ibv_context>>, api: Api) -> Result<Self> {
        let gid = Gid::default();
        let mut context = Self { owned, api, gid };
        if context.query_device()?.orig_attr.vendor_id != HISILICON {
            return Err(Errno::ENODEV);
        }
        let indices = 0..context.query_port(PORT)?.gid_tbl_len.min(256) as u32;
        let mut gids = indices.filter_map(|index| context.ipv4_gid(index));
        context.gid = gids.next().expect("the port has an IPv4 address");
        Ok(context)
    }

    /// The entry at `index`, if it is RoCE v2 over IPv4.
    fn ipv4_gid(&self, index: u32) -> Option<Gid> {
        let mut entry: ibv_gid_entry = zeroed();
        let size = size_of_val(&entry);
        // SAFETY: the context is live and the entry has that size.
        check(unsafe { _ibv_query_gid_ex(self.raw(), PORT.into(), index, &mut entry, 0, size) })
            .ok()?;
        // SAFETY: both views of a GID are plain bytes.
        let bytes = unsafe { entry.gid.raw };
        let is_ipv4 = std::net::Ipv6Addr::from(bytes).to_ipv4_mapped().is_some();
        let index = index as u8;
        (is_ipv4 && entry.gid_type == IBV_GID_TYPE_ROCE_V2).then_some(Gid { index, bytes })
    }

    /// Another context on the same device, by `ibv_open_device` and nothing else.
    pub fn reopen(&self) -> Result<Self> {
        // SAFETY: this context keeps its device alive.
        let open = || unsafe { ibv_open_device((*self.raw()).device) };
        let owned = Owned::create(open, ibv_close_device, Vec::new())?;
        Ok(Self { owned, ..*self })
    }

    /// The interfaces that its queues use.
    pub fn api(&self) -> Api {
        self.api
    }

    /// A handle to this context whose new queues use the interfaces `api`.
    #[must_use]
    pub fn with_api(&self, api: Api) -> Self {
        let context = self.clone();
        Self { api, ..context }
    }

    /// `ibv_query_device_ex`.
    pub fn query_device(&self) -> Result<ibv_device_attr_ex> {
        let mut attr = zeroed();
        let size = size_of_val(&attr);
        // SAFETY: the context is live and the attributes have that size.
        check(unsafe {
            extended!(self.raw(), query_device_ex)(self.raw(), null_mut(), &mut attr, size)
        })?;
        Ok(attr)
    }

    /// The limits and capabilities of the device.
    pub fn limits(&self) -> ibv_device_attr {
        self.query_device().expect("ibv_query_device").orig_attr
    }

    /// `ibv_query_port`.
    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut attr = zeroed();
        let size = size_of_val(&attr);
        // SAFETY: the context is live and the attributes have that size.
        check(unsafe { extended!(self.raw(), query_port)(self.raw(), port, &mut attr, size) })?;
        Ok(attr)
    }

    /// Whether this is the older chip.
    pub fn is_hip08(&self) -> bool {
        self.limits().hw_ver == HIP08_VERSION
    }

    /// The address of the port itself, so that no traffic leaves the device.
    pub fn own_address(&self) -> ibv_ah_attr {
        let mut address: ibv_ah_attr = zeroed();
        address.is_global = 1;
        address.port_num = PORT;
        address.grh.dgid.raw = self.gid.bytes;
        address.grh.sgid_index = self.gid.index;
        address.grh.hop_limit = 1;
        address
    }

    /// The port's GID for RoCE v2 over IPv4.
    pub fn gid(&self) -> [u8; 16] {
        self.gid.bytes
    }

    /// The way from this port to that of `other`.
    pub fn address_of(&self, other: &Self) -> ibv_ah_attr {
        let mut address = self.own_address();
        address.grh.dgid.raw = other.gid.bytes;
        address
    }

    /// The descriptor on which commands reach the kernel.
    pub fn command_fd(&self) -> i32 {
        // SAFETY: the context is live, and the field never changes.
        unsafe { (*self.raw()).cmd_fd }
    }

    /// `hnsctl inspect` on this process. It is the one that was installed with the provider, or else that in `PATH`.
    pub fn inspect(&self) -> Command {
        let library = Path::new(OsStr::from_bytes(self.provider_path().to_bytes()));
        let beside = library.with_file_name("../bin/hnsctl").canonicalize();
        let mut command = Command::new(beside.unwrap_or("hnsctl".into()));
        command.args(["inspect", &std::process::id().to_string()]);
        command
    }

    /// The library that owns `post_send`.
    pub fn provider_path(&self) -> &CStr {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the context is live; dladdr fills `info`; a provider is never unloaded.
        unsafe {
            let post_send = (*self.raw()).ops.post_send.expect("post_send");
            let found = libc::dladdr(post_send as *const c_void, info.as_mut_ptr());
            assert_ne!(found, 0, "no library owns post_send");
            CStr::from_ptr(info.assume_init().dli_fname)
        }
    }

    /// Whose library that is.
    pub fn provider(&self) -> Provider {
        if dv::is_ours(self) {
            Provider::Rust
        } else {
            Provider::System
        }
    }

    /// Whether an asynchronous event is waiting. The provider is not called.
    pub fn has_event(&self) -> bool {
        // SAFETY: the context is live, and the field never changes.
        readable(unsafe { (*self.raw()).async_fd })
    }

    /// The next asynchronous event, if one is waiting.
    pub fn try_event(&self) -> Option<Event> {
        self.has_event().then(|| self.next_event())
    }

    /// `ibv_get_async_event`, which waits without end.
    pub fn next_event(&self) -> Event {
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: the context is live, and the event is read only once the call has filled it.
        unsafe {
            assert_eq!(ibv_get_async_event(self.raw(), event.as_mut_ptr()), 0);
            ibv_ack_async_event(event.as_mut_ptr());
            let event = event.assume_init();
            Event {
                kind: EventKind(event.event_type as u32),
                object: event.element.qp.addr(),
            }
        }
    }

    /// Waits for an event of `kind`, passing over others, and returns its object.
    #[track_caller]
    pub fn wait_for(&self, kind: EventKind) -> usize {
        let wanted = || self.try_event().filter(|event| event.kind == kind);
        eventually(&format!("{kind:?}"), wanted).object
    }
}
