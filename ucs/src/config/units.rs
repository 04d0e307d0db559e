//! The grammar of quantities: sizes, counts, times and bandwidths.

use std::fmt;
use std::time::Duration;

use super::value::{Value, is_word};

/// Each is 1024 times the one before.
const MULTIPLES: [&str; 5] = ["", "k", "m", "g", "t"];

/// Splits `1.5e3 ms` into `1.5e3` and `ms`.
fn split_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    (number.trim_end(), &text[number.len()..])
}

fn amount(number: &str) -> Option<f64> {
    f64::parse(number).filter(|n| n.is_sign_positive())
}

/// The factor that `k`, `Mi` and the like stand for.
fn multiple(prefix: &str) -> Option<u64> {
    let letter = prefix
        .strip_suffix(['i', 'I'])
        .filter(|rest| !rest.is_empty());
    let power = MULTIPLES
        .iter()
        .position(|m| is_word(letter.unwrap_or(prefix), m))?;
    Some(1 << (10 * power))
}

/// A number of bytes: `512`, `8k`, `1.5 MiB` or `inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub usize);

impl Size {
    /// The number of bytes; `usize::MAX` for `inf`.
    pub const fn bytes(self) -> usize {
        self.0
    }
}

impl Value for Size {
    fn parse(text: &str) -> Option<Self> {
        if let Some(count) = Count::parse(text) {
            return Some(Self(count.get()));
        }
        let (number, unit) = split_unit(text);
        let factor = multiple(unit.strip_suffix(['b', 'B']).unwrap_or(unit))?;
        if let Ok(whole) = number.parse::<u64>() {
            return whole.checked_mul(factor)?.try_into().ok().map(Self);
        }
        // Part of a byte is refused: `8.192` may well be 8192 with a thousands separator.
        let bytes = amount(number)? * factor as f64;
        let fits = bytes < usize::MAX as f64 && (factor > 1 || !number.contains(['.', '-']));
        fits.then_some(Self(bytes as usize))
    }

    fn grammar() -> String {
        "<number>[b|k|m|g|t] | inf".into()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = match self.0 {
            0 => 0,
            bytes => (bytes.trailing_zeros() as usize / 10).min(MULTIPLES.len() - 1),
        };
        let unit = MULTIPLES[power].to_ascii_uppercase();
        f.pad(&format!("{}{unit}", Count(self.0 >> (10 * power))))
    }
}

/// A number of things, or `inf`, which UCX also spells `-1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count(pub usize);

impl Count {
    /// The number; `usize::MAX` for `inf`.
    pub const fn get(self) -> usize {
        self.0
    }
}

impl Value for Count {
    fn parse(text: &str) -> Option<Self> {
        if is_word(text, "-1") {
            return Some(Self(usize::MAX));
        }
        usize::parse(text).map(Self)
    }

    fn grammar() -> String {
        "<whole number> | inf".into()
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            usize::MAX => f.pad("inf"),
            count => count.fmt(f),
        }
    }
}

/// A length of time: `20` or `20s`, `1.5ms`, `2m` or `inf`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Time(f64);

impl Time {
    /// Past a century a time counts as `inf`, so adding one to an `Instant` cannot overflow.
    const LONGEST_SECONDS: f64 = 100.0 * 365.0 * 24.0 * 3600.0;

    /// The time in seconds; infinite for `inf`.
    pub const fn seconds(self) -> f64 {
        self.0
    }

    /// The time, or `None` for `inf`.
    pub fn duration(self) -> Option<Duration> {
        (self.0 <= Self::LONGEST_SECONDS).then(|| Duration::from_secs_f64(self.0))
    }
}

impl Value for Time {
    fn parse(text: &str) -> Option<Self> {
        if is_word(text, "inf") {
            return Some(Self(f64::INFINITY));
        }
        let (number, unit) = split_unit(text);
        let amount = amount(number)?;
        Some(Self(match unit.to_lowercase().as_str() {
            "h" => amount * 3600.0,
            "m" | "min" => amount * 60.0,
            "" | "s" | "sec" => amount,
            "ms" => amount / 1e3,
            "us" | "µs" | "μs" => amount / 1e6,
            "ns" => amount / 1e9,
            _ => return None,
        }))
    }

    fn grammar() -> String {
        "<number>[h|m|s|ms|us|ns] | inf".into()
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.duration() {
            Some(duration) => write!(f, "{duration:?}"),
            None => f.pad("inf"),
        }
    }
}

/// A data rate: `2200MBps`, `10 GB/s`, `100Gbps` or `inf`. `B` is bytes and `b` is bits.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Bandwidth(f64);

impl Bandwidth {
    /// The rate; infinite for `inf`.
    pub const fn bytes_per_second(self) -> f64 {
        self.0
    }
}

impl Value for Bandwidth {
    fn parse(text: &str) -> Option<Self> {
        if is_word(text, "inf") {
            return Some(Self(f64::INFINITY));
        }
        let (number, unit) = split_unit(text);
        let (prefix, per_second) = unit.split_once(['b', 'B'])?;
        let bits_in_unit = if unit.contains('B') { 8.0 } else { 1.0 };
        let rate = amount(number)? * multiple(prefix)? as f64 * bits_in_unit / 8.0;
        let is_rate = ["s", "ps", "/s"].iter().any(|end| is_word(per_second, end));
        is_rate.then_some(Self(rate))
    }

    fn grammar() -> String {
        "<number>[K|M|G|T]Bps (bytes) | <number>[K|M|G|T]bps (bits) | inf".into()
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_infinite() {
            return f.pad("inf");
        }
        write!(f, "{}MBps", self.0 / f64::from(1 << 20))
    }
}
