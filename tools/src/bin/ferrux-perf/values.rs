//! Parsers for the values of flags.

use std::time::Duration;

use clap::ValueEnum;
use rustix::thread::CpuSet;
use ucs::config::{Count, Size, Time, Value};

use crate::case::{Layout, MAX_PIECES, Memory, Test};

type Parsed<T> = Result<T, String>;

/// The value of one flag. Clap would take a `Vec` for a flag that repeats.
pub type List<T> = Box<[T]>;

fn list<T>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<List<T>> {
    text.split(',').map(item).collect()
}

pub fn size(text: &str) -> Parsed<usize> {
    let size = Size::parse(text).filter(|size| size.0 != usize::MAX);
    Ok(size.ok_or("expected a size, such as 8, 4k or 1M")?.0)
}

pub fn count(text: &str) -> Parsed<usize> {
    let count = Count::parse(text).filter(|count| count.0 != usize::MAX);
    Ok(count.ok_or("expected a whole number, such as 1000")?.0)
}

pub fn positive(text: &str) -> Parsed<usize> {
    match count(text)? {
        0 => Err("expected 1 or more".into()),
        count => Ok(count),
    }
}

pub fn positives(text: &str) -> Parsed<List<usize>> {
    list(text, positive)
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let range = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
    let time = Time::parse(text).and_then(Time::duration);
    time.filter(|time| range.contains(time))
        .ok_or("expected a time from 1ms to 24h, such as 2, 0.5s or 100ms".into())
}

/// `16,48` or `1k:16`, which is 16 pieces of 1 KiB.
pub fn pieces(text: &str) -> Parsed<List<usize>> {
    let mut pieces = Vec::new();
    for item in text.split(',') {
        let (len, times) = item.split_once(':').unwrap_or((item, "1"));
        let (len, times) = (size(len)?, positive(times)?);
        if times > MAX_PIECES - pieces.len() {
            return Err(format!("expected at most {MAX_PIECES} pieces"));
        }
        pieces.resize(pieces.len() + times, len);
    }
    Ok(pieces.into())
}

/// `8,4k` or `8..1M`, which doubles from one to the other.
pub fn sizes(text: &str) -> Parsed<List<usize>> {
    let ranges = list(text, |item| {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        let (first, last) = (size(first)?, size(last)?);
        if first > last {
            return Err("expected the smaller size first".into());
        }
        let next = |&size: &usize| (size < last).then(|| size.saturating_mul(2).clamp(1, last));
        Ok(Vec::from_iter(std::iter::successors(Some(first), next)))
    })?;
    Ok(ranges.concat().into())
}

/// `0,2` or `0-7`.
pub fn cpus(text: &str) -> Parsed<List<usize>> {
    let ranges = list(text, |item| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (count(first), count(last)) {
            (Ok(first), Ok(last)) if first <= last && last < CpuSet::MAX_CPU => {
                Ok(Vec::from_iter(first..=last))
            }
            _ => Err(format!(
                "expected CPU numbers below {}, such as 0,1 or 0-7",
                CpuSet::MAX_CPU
            )),
        }
    })?;
    Ok(ranges.concat().into())
}

pub fn choice<T: ValueEnum>(text: &str) -> Parsed<T> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names = Vec::from_iter(values.map(|value| value.get_name().to_owned()));
        format!("expected one of {}", names.join(", "))
    })
}

pub fn test(text: &str) -> Parsed<Test> {
    const TRANSPORT_ATOMICS: [&str; 5] = ["add_lat", "add_mr", "fadd", "swap", "cswap"];
    if TRANSPORT_ATOMICS.contains(&text.trim().to_lowercase().as_str()) {
        return Err("Ferrux does atomics above its transports; \
                    use ucp_add, ucp_fadd, ucp_swap or ucp_cswap"
            .into());
    }
    choice(text)
}

pub fn tests(text: &str) -> Parsed<List<Test>> {
    list(text, test)
}

/// `send[,receive]`. One value serves for both.
fn pair<T: Copy>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<[T; 2]> {
    match *list(text, item)? {
        [both] => Ok([both; 2]),
        [send, recv] => Ok([send, recv]),
        _ => Err("expected one value, or the sender's and the receiver's".into()),
    }
}

pub fn memories(text: &str) -> Parsed<[Memory; 2]> {
    pair(text, |name| ferrux_tools::memory_type(name).map(Memory))
}

/// As in ucx_perftest, `iov` alone leaves the receiver contiguous.
pub fn layouts(text: &str) -> Parsed<[Layout; 2]> {
    Ok(match pair(text, choice)? {
        [Layout::Iov, _] if !text.contains(',') => [Layout::Iov, Layout::Contig],
        layouts => layouts,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_double_and_end_on_their_last_size() {
        assert_eq!(
            *sizes("0..4, 3K..10k").unwrap(),
            [0, 1, 2, 4, 3072, 6144, 10240]
        );
        assert!(sizes("8..4").is_err());
    }

    #[test]
    fn pieces_repeat_up_to_the_limit() {
        assert_eq!(*pieces("16, 1k:2").unwrap(), [16, 1024, 1024]);
        assert_eq!(pieces("1:1048576").unwrap().len(), MAX_PIECES);
        assert!(pieces("1,1:1048576").is_err());
    }

    #[test]
    fn cpu_lists_take_ranges() {
        assert_eq!(*cpus("4, 0-2").unwrap(), [4, 0, 1, 2]);
    }
}
