//! Runs a command with a modelled hns RoCE device.
pub mod vfio;
