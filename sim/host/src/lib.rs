//! Runs a command with a modelled hns RoCE device.

pub mod platform;
pub mod port;
pub mod vfio;
