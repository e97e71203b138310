//! The structures and numbers of `verbs.h`, `driver.h` and `hnsdv.h` that the provider uses.
//!
//! Fields keep their C names, by which `tests/provider` checks them against each release's headers.
//! Nothing here knows the provider's own objects, so a pointer to one is raw.

#![allow(missing_docs)]

/// A C structure, described for checking against its header.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The structure's tag in C.
    pub name: &'static str,
    pub size: usize,
    /// The name, offset and size of each field. Those that start with `_` are not named so in C.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Defines `repr(C)` structures, and lists their [`Shape`]s as `SHAPES`.
macro_rules! structures {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident = $c_name:literal {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type,)* }
        )*

        pub(super) const SHAPES: &[$crate::abi::Shape] = &[$($crate::abi::Shape {
            name: $c_name,
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

mod attributes;
pub(crate) mod hnsdv;
mod numbers;
mod objects;
mod requests;

pub(crate) use attributes::*;
pub use numbers::NUMBERS;
pub(crate) use numbers::*;
pub(crate) use objects::*;
pub(crate) use requests::*;

/// Every structure that we share with libibverbs.
pub fn shapes() -> impl Iterator<Item = &'static Shape> {
    [attributes::SHAPES, objects::SHAPES, requests::SHAPES]
        .into_iter()
        .flatten()
}

/// Lets a structure start as C's would from `calloc`.
macro_rules! zero_by_default {
    ($($name:ident),*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the structure holds only integers, flags and pointers that may be null.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}
use zero_by_default;
