//! What C calls: the constructor, the device's operations, and through them the verbs.

mod hnsdv;
mod verbs;

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use hns_hw::{PCI_DEVICE_IDS, PCI_VENDOR_ID};

use crate::abi::hnsdv::hnsdv_context_attr;
use crate::abi::{Device, DeviceOps, Match, device_match};
use crate::context::{Context, Opened};
use crate::errno::{Errno, Result};
use crate::libibverbs::{self, Library, with_variable};
use crate::log::warn;
use crate::memory::{Handle, Ref, try_box};

/// Set if, and before, we register.
static LIBRARY: OnceLock<Library> = OnceLock::new();

// SAFETY: the table is never written, and points only at statics and functions.
unsafe impl Sync for DeviceOps {}

static MATCHES: [Match; PCI_DEVICE_IDS.len() + 1] = {
    let end = Match {
        driver_data: 0,
        u: 0,
        vendor: 0,
        device: 0,
        kind: device_match::SENTINEL,
    };
    let mut table = [end; PCI_DEVICE_IDS.len() + 1];
    let mut index = 0;
    while index < PCI_DEVICE_IDS.len() {
        table[index] = Match {
            vendor: PCI_VENDOR_ID,
            device: PCI_DEVICE_IDS[index],
            kind: device_match::PCI,
            ..end
        };
        index += 1;
    }
    table
};

static DEVICE_OPS: DeviceOps = DeviceOps {
    name: c"hns".as_ptr(),
    match_min_abi_version: 0,
    match_max_abi_version: i32::MAX as u32,
    match_table: MATCHES.as_ptr(),
    static_providers: 0,
    match_device: 0,
    alloc_context,
    import_context: 0,
    alloc_device,
    uninit_device,
};

/// The constructor. The link step names it, so that a program that only uses this crate's tables
/// does not become a provider.
#[unsafe(no_mangle)]
extern "C" fn hns_register_provider() {
    if !chosen() {
        return;
    }
    match libibverbs::bind() {
        Ok(library) => LIBRARY.get_or_init(|| library).register(&DEVICE_OPS),
        Err(mismatch) => warn(format_args!(
            "{mismatch}; leaving hns devices to the system's provider"
        )),
    }
}

fn chosen() -> bool {
    let choose = |name: &[u8]| {
        let is = |known: &str| name.trim_ascii().eq_ignore_ascii_case(known.as_bytes());
        if !is("system") && !is("rust") && !is("") {
            warn(format_args!(
                "ignoring HNS_PROVIDER=\"{}\": expected rust or system",
                name.escape_ascii()
            ));
        }
        !is("system")
    };
    with_variable(c"HNS_PROVIDER", choose).unwrap_or(true)
}

fn library() -> &'static Library {
    LIBRARY
        .get()
        .expect("libibverbs only calls a provider that has registered")
}

/// The convention of verbs that create: null, with the cause in `errno`.
fn or_errno<T>(result: Result<T>) -> Option<T> {
    // SAFETY: the location is this thread's own.
    result
        .inspect_err(|errno| unsafe { *libc::__errno_location() = errno.0 })
        .ok()
}

fn created<T>(result: Result<Box<T>>) -> Option<Handle<T>> {
    or_errno(result).map(Handle::new)
}

/// The convention of most other verbs: the cause itself. Many callers look in `errno` even so.
fn status(result: Result<()>) -> c_int {
    or_errno(result);
    Errno::status(result)
}

extern "C" fn alloc_device(_sysfs: *mut c_void) -> Option<Handle<Device>> {
    created(try_box(Device::default()))
}

extern "C" fn uninit_device(device: Handle<Device>) {
    let _ = device.free_after(|_| Ok(()));
}

extern "C" fn alloc_context(
    device: &'static Device,
    fd: c_int,
    attr: Option<&hnsdv_context_attr>,
) -> *mut c_void {
    or_errno(open(library(), device, fd, attr))
        .map_or(ptr::null_mut(), |opened| library().extended(&opened.verbs))
}

pub(crate) fn open(
    library: &'static Library,
    device: &'static Device,
    fd: c_int,
    attr: Option<&hnsdv_context_attr>,
) -> Result<Ref<Opened>> {
    let place = library.init_context::<Opened>(device, fd)?;
    // SAFETY: libibverbs has set up its part, and the rest is valid when zero.
    let opened = unsafe { place.as_ref() };
    match Context::open(library, opened, device, attr) {
        Ok(context) => opened.context.set(Some(Ref::new(Box::leak(context)))),
        Err(errno) => {
            // SAFETY: nobody else has seen the context.
            unsafe { library.free_context(place.cast()) };
            return Err(errno);
        }
    }
    library.install(&opened.verbs, verbs::find);
    Ok(Ref::new(opened))
}

pub(crate) unsafe extern "C" fn free_context(opened: NonNull<Opened>) {
    // SAFETY: the application has closed the context, whose own part `open` leaked.
    unsafe {
        let context = Box::from_raw(opened.as_ref().get().as_ptr().cast::<Context>());
        let library = context.library;
        // The pool still needs the descriptor.
        drop(context);
        library.free_context(opened.cast());
    }
}
