//! Open enumerations: the other side may write any number, so an unknown one stays representable.

/// Defines newtypes over integers, with named values.
macro_rules! codes {
    ($(
        $(#[$doc:meta])*
        pub struct $name:ident($repr:ty) { $($(#[$code_doc:meta])* $code:ident = $value:literal,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub $repr);

        impl $name {
            $(
                $(#[$code_doc])*
                #[doc = concat!("Code ", stringify!($value), ".")]
                pub const $code: Self = Self($value);
            )*

            /// Every known code, by name.
            pub const KNOWN: &'static [(&'static str, Self)] = &[$((stringify!($code), Self::$code)),*];

            /// The code that a field of the matching width holds.
            #[inline(always)]
            pub const fn from_bits(bits: u64) -> Self {
                Self(bits as $repr)
            }

            /// The code as a field's value.
            #[inline(always)]
            pub const fn bits(self) -> u64 {
                self.0 as u64
            }

            /// The code's name, if it is a known one.
            pub fn name(self) -> Option<&'static str> {
                Self::KNOWN.iter().find(|(_, code)| *code == self).map(|&(name, _)| name)
            }
        }

        impl From<$name> for u64 {
            #[inline(always)]
            fn from(code: $name) -> u64 {
                code.bits()
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{:#x}", self.0),
                }
            }
        }
    )*};
}
