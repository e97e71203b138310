//! How the device reaches host memory: DMA, context tables, buffer tables and keys.

mod contexts;
mod dma;
mod keys;
mod protection;
mod walk;

pub(crate) use contexts::{Context, ContextTables, Geometry, Stored, Table};
pub(crate) use dma::{Payload, Side};
pub(crate) use protection::{Accessor, Right, mpt_index};
pub(crate) use walk::{Ring, Translation};
