//! A record of what reaches the device, decoded by field name.

pub(crate) mod describe;

use std::fmt;

/// One doorbell, WQE, command or context. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// What it is, such as `doorbell` or `qpc`.
    pub kind: String,
    /// Its fields, by name.
    pub fields: Vec<(String, u64)>,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)?;
        self.fields
            .iter()
            .try_for_each(|(name, value)| write!(f, " {name}={value:#x}"))
    }
}

/// Where records go. A trace file has one on each line.
pub type Sink = Box<dyn FnMut(&Record) + Send>;
