//! What C calls: the constructor, the device's operations, and through them the verbs.

mod hnsdv;
mod verbs;

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use hns_hw::{PCI_DEVICE_IDS, PCI_VENDOR_ID};

use crate::abi::hnsdv::hnsdv_context_attr;
use crate::abi::{DeviceOps, IbvContext, Match, MatchKind, VerbsDevice};
use crate::context::{Context, OpenContext};
use crate::errno::{Errno, Result};
use crate::heap::{Ref, try_box};
use crate::libibverbs::{self, Library, MOST_COPIES};
use crate::log::{Log, warn};
use crate::os::{Process, uncancellable, with_variable};
use crate::sync::fence;

/// Each libibverbs that we serve. It is set just before we register, so every call from libibverbs finds it.
static LIBRARIES: [OnceLock<Library>; MOST_COPIES] = [const { OnceLock::new() }; MOST_COPIES];

static MATCHES: [Match; PCI_DEVICE_IDS.len() + 1] = {
    let end = Match {
        driver_data: 0,
        u: 0,
        vendor: 0,
        device: 0,
        kind: MatchKind::SENTINEL,
    };
    let mut table = [end; PCI_DEVICE_IDS.len() + 1];
    let mut index = 0;
    while index < PCI_DEVICE_IDS.len() {
        table[index] = Match {
            vendor: PCI_VENDOR_ID,
            device: PCI_DEVICE_IDS[index],
            kind: MatchKind::PCI,
            ..end
        };
        index += 1;
    }
    table
};

/// One for each of [`LIBRARIES`], so that a device tells whose it is.
static DEVICE_OPS: [DeviceOps; MOST_COPIES] = [OPS; MOST_COPIES];

const OPS: DeviceOps = DeviceOps {
    name: &c"hns".to_bytes_with_nul()[0],
    match_min_abi_version: 0,
    match_max_abi_version: i32::MAX as u32,
    match_table: &MATCHES,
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
    if !is_chosen() {
        return;
    }
    if !Process::watch_forks() {
        return warn(format_args!(
            "out of memory; leaving hns devices to the system's provider"
        ));
    }
    fence::register();
    let places = LIBRARIES.iter().zip(&DEVICE_OPS);
    for (object, (place, ops)) in uncancellable(libibverbs::copies).zip(places) {
        match uncancellable(|| libibverbs::bind(&object)) {
            // SAFETY: `OPS` has a C string for its name, and `MATCHES` ends with a sentinel.
            Ok(library) => unsafe { place.get_or_init(|| library).register(ops) },
            Err(mismatch) => warn(format_args!(
                "{mismatch}; leaving hns devices to the system's provider"
            )),
        }
    }
}

fn is_chosen() -> bool {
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

/// The libibverbs that has listed `device`, if the device is ours.
fn library_of(device: &VerbsDevice) -> Option<&'static Library> {
    let is_its_own = |ops: &DeviceOps| ptr::eq(ops, device.ops());
    LIBRARIES[DEVICE_OPS.iter().position(is_its_own)?].get()
}

/// C's convention for verbs that create an object: null on failure, with the cause in `errno`.
fn or_errno<T>(result: Result<T>) -> Option<T> {
    // SAFETY: `__errno_location` gives a valid pointer to this thread's own `errno`.
    result
        .inspect_err(|errno| unsafe { *libc::__errno_location() = errno.0 })
        .ok()
}

/// C's convention for most other verbs: 0 or the cause. `errno` is set too, since many callers read it.
fn status(result: Result<()>) -> c_int {
    or_errno(result);
    Errno::status(result)
}

extern "C" fn alloc_device(_sysfs: *mut c_void) -> Option<Box<VerbsDevice>> {
    or_errno(try_box(VerbsDevice::default()))
}

extern "C" fn uninit_device(_device: Box<VerbsDevice>) {}

/// # Safety
///
/// `fd` is an open descriptor of `device`, and the context takes it over.
unsafe extern "C" fn alloc_context(
    device: &VerbsDevice,
    fd: c_int,
    attr: Option<&hnsdv_context_attr>,
) -> *mut c_void {
    let library = library_of(device).expect("libibverbs only passes a provider its own devices");
    // SAFETY: libibverbs passes one of our devices, and hands over its descriptor. `open` gives a live context.
    unsafe {
        or_errno(open(library, device, fd, attr)).map_or(ptr::null_mut(), |opened| {
            library.extended(&opened.as_ref().verbs)
        })
    }
}

/// # Safety
///
/// `fd` is an open descriptor of `device`, and the context takes it over.
pub(crate) unsafe fn open(
    library: &'static Library,
    device: &VerbsDevice,
    fd: c_int,
    attr: Option<&hnsdv_context_attr>,
) -> Result<NonNull<OpenContext>> {
    // SAFETY: `init_context` gets the device's descriptor, and gives an `OpenContext` that nobody else sees
    // yet. Its `verbs` is new, and `free_context` frees that after `context`. `find` gives C's prototypes.
    unsafe {
        let place = library.init_context::<OpenContext>(device, fd)?;
        let verbs = Ref::new(place.cast::<IbvContext>().as_ref());
        let context = Context::open(library, verbs, Log::new(device.name()), attr)
            .inspect_err(|_| library.free_context(place.cast()))?;
        let find = match context.pool {
            Some(_) => verbs::find_with_pool,
            None => verbs::find,
        };
        (&raw mut (*place.as_ptr()).context).write(context);
        library.install(&verbs, find);
        Ok(place)
    }
}

/// # Safety
///
/// `opened` came from [`open`], and neither it nor its objects are used again.
pub(crate) unsafe extern "C" fn free_context(opened: NonNull<OpenContext>) {
    // SAFETY: `open` has written `context` into memory from `init_context`, and neither is used again.
    unsafe {
        let context = (&raw const (*opened.as_ptr()).context).read();
        let library = context.library;
        // The pool still needs the descriptor.
        drop(context);
        library.free_context(opened.cast());
    }
}
