//! Tables of keys, and how a table inherits from its parent.

use std::iter;

use super::{Settings, Value};
use crate::{Error, Result, Status};

/// A struct of settings, declared with [`config_table!`](crate::config_table).
pub trait Table: Sized {
    /// The table's keys, defaults and help.
    const INFO: &'static TableInfo;

    #[doc(hidden)]
    fn read_fields(reader: &Reader<'_>) -> Result<Self>;
}

/// Describes a [`Table`].
#[derive(Debug)]
pub struct TableInfo {
    /// The heading in listings.
    pub title: &'static str,
    /// What stands between `UCX_` and each field's name, such as `TCP_`.
    pub prefix: &'static str,
    /// The table whose fields this one also has.
    pub parent: Option<&'static TableInfo>,
    /// Names of inherited fields, with the default that each has in this table.
    pub overrides: &'static [(&'static str, &'static str)],
    /// The table's own fields.
    pub fields: &'static [FieldInfo],
}

/// Describes one field of a [`Table`].
#[derive(Debug)]
pub struct FieldInfo {
    /// The key without any prefix.
    pub name: &'static str,
    /// The value when nothing sets one.
    pub default: &'static str,
    /// The doc comment.
    pub help: &'static str,
    /// Describes the values that the field takes.
    pub grammar: fn() -> String,
    /// Whether the field takes a value.
    pub accepts: fn(&str) -> bool,
}

impl TableInfo {
    /// This table, then its parent, and so on.
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |table| table.parent)
    }

    /// The table's own fields, then the inherited ones.
    pub(super) fn all_fields(&self) -> impl Iterator<Item = &'static FieldInfo> {
        self.lineage().flat_map(|table| table.fields)
    }

    /// The prefixes that a field answers to, most specific first.
    pub(super) fn prefixes(&self) -> impl Iterator<Item = &'static str> {
        self.lineage().map(|table| table.prefix).chain([""])
    }

    pub(super) fn default_of(&self, field: &FieldInfo) -> &'static str {
        let mut overrides = self.lineage().flat_map(|table| table.overrides);
        let nearest = overrides.find(|(name, _)| *name == field.name);
        nearest.map_or(field.default, |(_, default)| default)
    }

    /// Whether the normalized `key` sets one of this table's fields.
    pub(super) fn has_key(&self, key: &str) -> bool {
        let mut names = self
            .prefixes()
            .filter_map(|prefix| key.strip_prefix(prefix));
        names.any(|name| self.all_fields().any(|field| field.name == name))
    }
}

/// Looks fields up on behalf of one table, its inherited ones too.
#[doc(hidden)]
pub struct Reader<'a> {
    pub(super) settings: &'a Settings,
    pub(super) table: &'static TableInfo,
}

impl Reader<'_> {
    pub fn field<T: Value>(&self, field: &FieldInfo) -> Result<T> {
        self.parse(field, T::parse)
    }

    pub(super) fn parse<T>(
        &self,
        field: &FieldInfo,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T> {
        let found = self.settings.find(self.table, field);
        parse(found.value).ok_or_else(|| {
            let message = format!(
                "invalid value {:?} for UCX_{}{} (from {}); expected {}",
                found.value,
                found.prefix,
                field.name,
                found.source,
                (field.grammar)(),
            );
            Error::new(Status::InvalidParam, message)
        })
    }
}

/// Declares a struct of settings, with each key beside its default and its help.
///
/// A key answers to its table's prefix, then to each ancestor's, then to none. `parent` is
/// optional; its braces give inherited keys another default. Every key needs a doc comment.
///
/// ```
/// use ucs::config::{Count, Settings, Size};
///
/// ucs::config_table! {
///     /// InfiniBand
///     pub struct IbConfig {
///         prefix: "IB_",
///         /// The size of a bounce buffer.
///         SEG_SIZE => seg_size: Size = "4k",
///     }
/// }
/// ucs::config_table! {
///     /// Reliable connections
///     pub struct RcConfig {
///         prefix: "RC_",
///         parent: ib: IbConfig { SEG_SIZE = "8k" },
///         /// The most operations in flight.
///         MAX_OP => max_op: Count = "inf",
///     }
/// }
///
/// let mut settings = Settings::defaults();
/// settings.set("UCX_IB_MAX_OP", "16");
/// let rc: RcConfig = settings.read()?;
/// assert_eq!((rc.max_op.get(), rc.ib.seg_size.bytes()), (16, 8192));
/// # Ok::<(), ucs::Error>(())
/// ```
#[macro_export]
macro_rules! config_table {
    (
        $(#[doc = $title:literal])+
        $vis:vis struct $name:ident {
            prefix: $prefix:literal,
            $(parent: $parent:ident : $parent_type:ty
                $({ $($inherited:ident = $new_default:expr),* $(,)? })?,)?
            $($(#[doc = $help:literal])+ $key:ident => $field:ident : $type:ty = $default:expr),*
            $(,)?
        }
    ) => {
        $(#[doc = $title])+
        #[derive(Clone, Debug)]
        $vis struct $name {
            $(
                /// The inherited settings.
                pub $parent: $parent_type,
            )?
            $($(#[doc = $help])+ pub $field: $type,)*
        }

        impl $crate::config::Table for $name {
            const INFO: &'static $crate::config::TableInfo = &$crate::config::TableInfo {
                title: concat!($($title),+).trim_ascii(),
                prefix: $prefix,
                parent: $crate::config_table!(@parent $($parent_type)?),
                overrides: &[$($($((stringify!($inherited), $new_default)),*)?)?],
                fields: &[$($crate::config::FieldInfo {
                    name: stringify!($key),
                    default: $default,
                    help: concat!($($help, "\n"),+),
                    grammar: <$type as $crate::config::Value>::grammar,
                    accepts: <$type as $crate::config::Value>::accepts,
                }),*],
            };

            fn read_fields(reader: &$crate::config::Reader<'_>) -> $crate::Result<Self> {
                let [$($field),*] = Self::INFO.fields else {
                    unreachable!("the description lists the same fields as the struct")
                };
                Ok(Self {
                    $($parent: <$parent_type as $crate::config::Table>::read_fields(reader)?,)?
                    $($field: reader.field($field)?,)*
                })
            }
        }

        impl Default for $name {
            fn default() -> Self {
                let defaults = $crate::config::Settings::defaults();
                defaults.read().expect("each default follows its key's grammar")
            }
        }
    };
    (@parent) => { None };
    (@parent $type:ty) => { Some(<$type as $crate::config::Table>::INFO) };
}

/// Declares an enum that can be a field of a [`config_table!`](crate::config_table).
///
/// Each variant has a name, and may have other spellings. The enum is `Copy`, `Eq`, `Hash`,
/// `Debug` and `Display`.
///
/// ```
/// use ucs::config::Value;
///
/// ucs::config_enum! {
///     /// Who moves the data.
///     pub enum Scheme {
///         /// The receiver.
///         Get = "get_zcopy" | "get",
///         /// The sender.
///         Put = "put_zcopy",
///     }
/// }
///
/// assert_eq!(Scheme::parse(" GET "), Some(Scheme::Get));
/// assert_eq!(Scheme::Get.name(), "get_zcopy");
/// ```
#[macro_export]
macro_rules! config_enum {
    (
        $(#[$attribute:meta])*
        $vis:vis enum $name:ident {
            $($(#[$variant_attribute:meta])* $variant:ident = $word:literal $(| $alias:literal)*),+
            $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $vis enum $name {
            $($(#[$variant_attribute])* $variant,)+
        }

        impl $name {
            /// The variant's name in settings.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl $crate::config::Value for $name {
            fn parse(text: &str) -> Option<Self> {
                let spellings = [$(($word, Self::$variant), $(($alias, Self::$variant),)*)+];
                spellings
                    .into_iter()
                    .find(|(word, _)| word.eq_ignore_ascii_case(text.trim()))
                    .map(|(_, variant)| variant)
            }

            fn grammar() -> String {
                [$($word),+].join(" | ")
            }
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
