//! rdma-sys asks for bindgen 0.59, which panics on the names that libclang 16 and later give to
//! anonymous structures. The workspace patches this in its place.

pub use newer::Builder;
