//! Address handles.

/// A route for datagrams. It holds nothing of the device's.
#[derive(Clone, Copy, Debug)]
pub struct Ah {}
