//! The libibverbs provider for hns RoCE devices.
