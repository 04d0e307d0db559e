//! Declares C structures and constants, and checks them against the C headers in tests.

/// Declares `#[repr(C)]` structures that are valid when zeroed, and `$facts()`, their layout as C
/// expressions. `as "name"` gives a field's C name, and `as ""` marks padding. A structure marked
/// `prefix` declares only the first fields of one that the library allocates.
macro_rules! c_structs {
    ($facts:ident; $(
        $(#[$attribute:meta])*
        $($prefix:ident)? ($c_type:literal) struct $name:ident {
            $($field:ident $(as $c_field:literal)?: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$attribute])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the fields are numbers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub fn $facts() -> Vec<$crate::ib::sys::layout::Fact> {
            let mut facts = Vec::new();
            $(
                if stringify!($($prefix)?).is_empty() {
                    facts.push((format!("sizeof({})", $c_type), size_of::<$name>() as i128));
                }
                $(
                    let field = [$($c_field,)? stringify!($field)][0];
                    if !field.is_empty() {
                        let offset = std::mem::offset_of!($name, $field);
                        facts.push((format!("offsetof({}, {field})", $c_type), offset as i128));
                        let size = format!("sizeof((({} *)0)->{field})", $c_type);
                        facts.push((size, size_of::<$type>() as i128));
                    }
                )*
            )*
            facts
        }
    };
}

/// Declares constants whose C names are `$prefix` and their own, and `$facts()`, their values.
macro_rules! c_constants {
    ($facts:ident, $prefix:literal; $($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub fn $facts() -> Vec<$crate::ib::sys::layout::Fact> {
            vec![$($((concat!($prefix, stringify!($name)).into(), $name as i128),)*)*]
        }
    };
}

pub(crate) use {c_constants, c_structs};

/// A constant expression in C, and the value that the bindings assume.
#[cfg(test)]
pub type Fact = (String, i128);

/// Has the C compiler confirm every fact.
#[cfg(test)]
pub fn check(header: &str, facts: &[Fact]) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    for (expression, value) in facts {
        source += &format!("_Static_assert(({expression}) == {value}, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("a C compiler is installed");
    let input = compiler.stdin.take();
    input.unwrap().write_all(source.as_bytes()).unwrap();
    let agrees = compiler.wait().unwrap().success();
    assert!(agrees, "the bindings differ from {header}");
}
