//! Makes the stock libibverbs find `hns-sim`'s device.
//!
//! `hns-sim` preloads this library into its command. It stands where the kernel's system calls
//! would: [`paths`] shows sysfs and the device nodes, [`files`] forwards what is done to those, [`doorbell`] turns stores
//! to device memory into messages, [`signals`] keeps the program's own use of SIGSEGV working, and
//! [`clock`] lets a test stop and move time.
//!
//! Any of this can run in a signal handler, between `fork` and `exec`, or inside an allocator, so
//! none of it allocates, unless the function that it hides does.

// The test harness must not get the C library's functions replaced.
#![cfg_attr(test, allow(dead_code))]

#[allow(unsafe_code)]
mod channel;
#[allow(unsafe_code)]
mod clock;
#[allow(unsafe_code)]
mod credentials;
#[allow(unsafe_code)]
mod doorbell;
#[allow(unsafe_code)]
mod files;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod netlink;
#[allow(unsafe_code)]
mod network;
#[allow(unsafe_code)]
mod paths;
#[allow(unsafe_code)]
mod signals;
mod store;
#[allow(unsafe_code)]
mod system;
#[allow(unsafe_code)]
mod threads;
#[allow(unsafe_code)]
mod tools;
