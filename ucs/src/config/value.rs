//! The grammar of words, plain numbers and lists.

use std::fmt;
use std::ops::RangeInclusive;

use super::Size;

/// A type that a setting can have.
pub trait Value: Sized {
    /// Reads `text`, whatever its case and the spaces around its parts.
    fn parse(text: &str) -> Option<Self>;

    /// Describes what [`parse`](Self::parse) takes, for help and error messages.
    fn grammar() -> String;

    /// Whether `text` follows the grammar.
    fn accepts(text: &str) -> bool {
        Self::parse(text).is_some()
    }
}

pub(super) fn is_word(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

/// The items between commas, without empty ones.
fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

crate::config_enum! {
    /// Whether to use a feature that may be missing.
    pub enum Ternary {
        /// Do without it.
        No = "no" | "n" | "off" | "false" | "0",
        /// Use it, and fail if it is missing.
        Yes = "yes" | "y" | "on" | "true" | "1",
        /// Use it if it is there.
        Try = "try" | "maybe" | "auto",
    }
}

impl Value for bool {
    fn parse(text: &str) -> Option<Self> {
        match Ternary::parse(text)? {
            Ternary::No => Some(false),
            Ternary::Yes => Some(true),
            Ternary::Try => None,
        }
    }

    fn grammar() -> String {
        "y | n".into()
    }
}

macro_rules! whole_number_values {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Option<Self> {
                let text = text.trim().to_ascii_lowercase();
                match text.strip_prefix("0x") {
                    Some(digits) => Self::from_str_radix(digits, 16).ok(),
                    None if text == "inf" => Some(Self::MAX),
                    None => text.parse().ok(),
                }
            }

            fn grammar() -> String {
                format!("<whole number, 0 to 2^{}-1>", Self::BITS)
            }
        }
    )+};
}

whole_number_values!(u8, u16, u32, u64, usize);

impl Value for f64 {
    fn parse(text: &str) -> Option<Self> {
        text.trim().parse().ok().filter(|n: &Self| n.is_finite())
    }

    fn grammar() -> String {
        "<number>".into()
    }
}

impl Value for String {
    fn parse(text: &str) -> Option<Self> {
        Some(text.trim().into())
    }

    fn grammar() -> String {
        "<text>".into()
    }
}

impl<T: Value> Value for Vec<T> {
    fn parse(text: &str) -> Option<Self> {
        items(text).map(T::parse).collect()
    }

    fn grammar() -> String {
        format!("a comma-separated list of: {}", T::grammar())
    }
}

/// A value, or `auto` to leave the choice to the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Auto<T>(pub Option<T>);

impl<T: Clone> Auto<T> {
    /// The value, or `None` for `auto`.
    pub fn value(&self) -> Option<T> {
        self.0.clone()
    }

    /// The value, or `automatic` for `auto`.
    pub fn or(&self, automatic: T) -> T {
        self.value().unwrap_or(automatic)
    }
}

impl<T: Value> Value for Auto<T> {
    fn parse(text: &str) -> Option<Self> {
        if is_word(text, "auto") {
            return Some(Self(None));
        }
        T::parse(text).map(|value| Self(Some(value)))
    }

    fn grammar() -> String {
        format!("{} | auto", T::grammar())
    }
}

impl<T: fmt::Display> fmt::Display for Auto<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(f),
            None => f.pad("auto"),
        }
    }
}

/// A choice among names: `all`, `a,b`, or `^a,b` for all but those.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllowList {
    /// Every name.
    All,
    /// These names alone.
    Only(Vec<String>),
    /// Every name but these.
    Except(Vec<String>),
}

impl AllowList {
    /// Whether `name` is chosen, in any case.
    pub fn allows(&self, name: &str) -> bool {
        self.allows_any(&[name])
    }

    /// Whether a thing with these `aliases` is chosen: listing any one includes or excludes it.
    pub fn allows_any(&self, aliases: &[&str]) -> bool {
        let is_alias = |name: &String| aliases.iter().any(|alias| is_word(name, alias));
        match self {
            Self::All => true,
            Self::Only(names) => names.iter().any(is_alias),
            Self::Except(names) => !names.iter().any(is_alias),
        }
    }
}

impl Value for AllowList {
    fn parse(text: &str) -> Option<Self> {
        let excluded = text.trim().strip_prefix('^');
        // `^a,^b` can only mean `^a,b`, but `a,^b` has no clear meaning.
        let names: Vec<String> = match excluded {
            Some(list) => items(list)
                .map(|name| name.trim_start_matches('^').trim().into())
                .collect(),
            None => items(text).map(String::from).collect(),
        };
        let has_all = names.iter().any(|name| is_word(name, "all"));
        if names.iter().any(|name| name.contains(['^', ' ', '\t'])) {
            return None;
        }
        Some(match (excluded, has_all) {
            (None, true) => Self::All,
            (None, false) => Self::Only(names),
            (Some(_), true) => Self::Only(Vec::new()),
            (Some(_), false) => Self::Except(names),
        })
    }

    fn grammar() -> String {
        "all | <name>,<name>,... | ^<name>,<name>,... (all but these)".into()
    }
}

impl fmt::Display for AllowList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Only(names) => f.write_str(&names.join(",")),
            Self::Except(names) => write!(f, "^{}", names.join(",")),
        }
    }
}

/// One port, or `first-last`. Port 0 lets the system choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// The ports to try; never empty.
    pub fn ports(&self) -> RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl Value for PortRange {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last).then_some(Self { first, last })
    }

    fn grammar() -> String {
        "<port> | <first port>-<last port>, from 0 to 65535".into()
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.last - self.first {
            0 => write!(f, "{}", self.first),
            _ => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

/// A size that may differ within a host and between hosts: `8k`, or `intra:8k,inter:auto`.
///
/// An item without a label covers the side that has none; a side that is left out is `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threshold {
    intra: Auto<Size>,
    inter: Auto<Size>,
}

impl Threshold {
    /// The size in bytes for a peer on this host or on another; `None` for `auto`.
    pub fn get(&self, same_host: bool) -> Option<usize> {
        let size = if same_host { self.intra } else { self.inter };
        size.value().map(Size::bytes)
    }
}

impl Value for Threshold {
    fn parse(text: &str) -> Option<Self> {
        let (mut intra, mut inter, mut both) = (None, None, None);
        for item in items(text) {
            let (side, size) = match item.split_once(':') {
                None => (&mut both, item),
                Some((label, size)) if is_word(label, "intra") => (&mut intra, size),
                Some((label, size)) if is_word(label, "inter") => (&mut inter, size),
                Some(_) => return None,
            };
            // A repeat is refused, or `8,192` would be read as 192.
            if side.replace(Auto::parse(size)?).is_some() {
                return None;
            }
        }
        intra.or(inter).or(both)?;
        let rest = both.unwrap_or(Auto(None));
        Some(Self {
            intra: intra.unwrap_or(rest),
            inter: inter.unwrap_or(rest),
        })
    }

    fn grammar() -> String {
        format!("{}, or intra:<that>,inter:<that>", Auto::<Size>::grammar())
    }
}
