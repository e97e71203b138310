//! The hns RoCE driver's logic, independent of the platform it runs on.
#![no_std]

mod ah;
mod error;
pub mod platform;
pub mod verbs;

pub use ah::Ah;
pub use error::{Errno, Result, ensure};
