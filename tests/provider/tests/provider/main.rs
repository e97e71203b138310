//! The provider's binary interface: towards libibverbs, towards programs, and towards the loader.

mod elf;
mod header;
mod loading;
mod orderings;
mod releases;
