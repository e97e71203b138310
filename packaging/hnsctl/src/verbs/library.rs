//! Which libraries are in this process.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, mem, ptr};

use anyhow::{Result, bail};

use super::sys;
use crate::paths::real_path;

const PROVIDER_VARIABLE: &str = "HNS_PROVIDER";

/// The name under which the library that holds `address` was loaded.
fn name_of(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: zeroes are a valid `Dl_info`. Its name lives as long as the library, and none is unloaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// The real file of the library that holds `address`.
pub(super) fn file_of(address: *const c_void) -> PathBuf {
    let name = name_of(address).unwrap_or_default();
    real_path(Path::new(OsStr::from_bytes(name.to_bytes())))
}

/// Looks for `symbol` in the library that holds `address`. Null if it has none.
pub(super) fn symbol_beside(address: *const c_void, symbol: &CStr) -> *mut c_void {
    let Some(name) = name_of(address) else {
        return ptr::null_mut();
    };
    // SAFETY: both strings are terminated, and nothing new is loaded.
    unsafe {
        match libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) {
            library if library.is_null() => library,
            library => libc::dlsym(library, symbol.as_ptr()),
        }
    }
}

pub fn libibverbs() -> PathBuf {
    file_of(sys::ibv_open_device as *const c_void)
}

pub fn dynamic_loader() -> PathBuf {
    // SAFETY: the call has no precondition.
    file_of(unsafe { libc::getauxval(libc::AT_BASE) } as *const c_void)
}

/// Loads our provider. Before the first device list, that puts it ahead of every other.
pub fn prefer(provider: &Path) -> Result<()> {
    let name = CString::new(provider.as_os_str().as_bytes())?;
    // SAFETY: this program starts no thread before it opens a device. A failed `dlopen` leaves a message.
    unsafe {
        env::remove_var(PROVIDER_VARIABLE);
        if libc::dlopen(name.as_ptr(), libc::RTLD_NOW).is_null() {
            bail!("{}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
        }
    }
    Ok(())
}

/// Has our provider stand aside. It counts only before the first device list.
pub fn prefer_system() {
    // SAFETY: this program starts no thread before it opens a device.
    unsafe { env::set_var(PROVIDER_VARIABLE, "system") };
}

/// It counts for the devices that this process or its children open from now on.
pub fn turn_off_direct_wqe() {
    // SAFETY: this program starts no thread before it opens a device.
    unsafe { env::set_var("HNS_DIRECT_WQE", "0") };
}
