//! What crosses between user space and the hns kernel driver, and the [`registry`] that `hnsctl` reads from the provider.
//!
//! Every structure is plain data with no implicit padding. With the `zerocopy` feature they
//! convert to and from bytes.

#![no_std]
#![forbid(unsafe_code)]

/// Defines `repr(C)` structures of integers, whose fields keep the names that C gives them.
macro_rules! plain {
    ($(
        $(#[$doc:meta])*
        pub struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[cfg_attr(
            feature = "zerocopy",
            derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)
        )]
        #[repr(C)]
        #[allow(missing_docs)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl $crate::sealed::Sealed for $name {}

        impl $crate::Plain for $name {
            const FIELDS: &'static [$crate::Member] = &[$($crate::Member {
                name: stringify!($field),
                offset: core::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*];
        }

        const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*, "implicit padding");
    )*};
}

pub mod dca;
pub mod hns;
pub mod registry;
pub mod uverbs;

mod sealed {
    pub trait Sealed {}
}

/// A structure of integers with no implicit padding, of which every bit pattern is a value.
///
/// The kernel module copies these to and from a process as bytes, so only this crate can name one.
pub trait Plain: Copy + Default + sealed::Sealed {
    /// Where each field lies, for checking against the C headers.
    const FIELDS: &'static [Member];
}

/// The place of one field of a [`Plain`] structure.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// The field's name.
    pub name: &'static str,
    /// Its offset in bytes.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
}
