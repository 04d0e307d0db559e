//! UCX's constants and structures, under their C names. The tests compare each with UCX's headers.

#![allow(non_camel_case_types)]
// Only the integration tests, which include this module, read the tables.
#![cfg_attr(test, allow(dead_code))]

/// Declares constants and, for the tests, a table of them.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}

/// Declares C structures and, for the tests, a table of their sizes and offsets.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        /// C expressions, and the values that they must have.
        #[cfg(test)]
        pub const LAYOUTS: &[(&str, usize)] = &[$(
            (concat!("sizeof(", stringify!($name), ")"), size_of::<$name>()),
            $(
                (
                    concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"),
                    std::mem::offset_of!($name, $field),
                ),
                (
                    concat!("sizeof(((", stringify!($name), "*)0)->", stringify!($field), ")"),
                    size_of::<$type>(),
                ),
            )*
        )*];
    };
}

mod constants;
mod structures;

pub use constants::*;
pub use structures::*;
