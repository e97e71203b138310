// SPDX-License-Identifier: GPL-2.0-only
//! rustc links a crate of this name into everything. Ours is empty: `memcpy` and its like are the
//! kernel's, and code that needs floating point or 128-bit division fails to link.
#![feature(compiler_builtins)]
#![compiler_builtins]
#![no_builtins]
#![no_std]
