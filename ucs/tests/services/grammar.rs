use std::fmt::Debug;
use std::time::Duration;

use proptest::prelude::*;
use ucs::config::{
    AllowList, Auto, Bandwidth, Count, PortRange, Size, Ternary, Threshold, Time, Value,
};
use ucs::log::Level;
use ucs::mpool::AllocMethod;

/// `cases` and `refused` hold spellings between `|`. Each is also tried with spaces around it.
#[track_caller]
fn check<T: Value, R: PartialEq + Debug>(
    view: impl Fn(T) -> R,
    cases: &[(&str, R)],
    refused: &str,
) {
    for (spellings, expected) in cases {
        for text in spellings
            .split('|')
            .flat_map(|text| [text.into(), format!(" {text}\t\r")])
        {
            assert_eq!(
                T::parse(&text).map(&view).as_ref(),
                Some(expected),
                "{text:?}"
            );
        }
    }
    for text in refused.split('|') {
        assert!(!T::accepts(text), "{text:?}");
    }
}

#[test]
fn words() {
    check(
        |flag: bool| flag,
        &[("y|YES|On|1|true", true), ("n|No|OFF|0|False", false)],
        "|try|2",
    );
    check(
        |t: Ternary| t,
        &[("try|Maybe", Ternary::Try), ("y", Ternary::Yes)],
        "|tr",
    );
    check(
        |l: Level| l,
        &[("WARN|warning", Level::Warn), ("req|DATA", Level::Trace)],
        "loud",
    );
}

#[test]
fn numbers() {
    check(
        |n: u32| n,
        &[("255|0xff|0XFF|+255", 255), ("inf", u32::MAX)],
        "|-1|4294967296|1.5|1,000",
    );
    check(Count::get, &[("7", 7), ("INF|-1", usize::MAX)], "-2|auto");
    check(|n: f64| n, &[("0.5|5e-1", 0.5)], "nan|inf|0,5");
    check(
        |n: Auto<u32>| n.or(9),
        &[("Auto", 9), ("3", 3)],
        "automatic",
    );
}

#[test]
fn sizes() {
    let cases = [
        ("8192|8192b|8k|8K|8 KB|8kib|0x2000", 8192),
        ("1.5m|1536k", 3 << 19),
        ("5G", 5 << 30),
        ("0|0k", 0),
        ("Inf", usize::MAX),
    ];
    check(
        Size::bytes,
        &cases,
        "|k|8x|8i|8kk|-8k|8.192|8,192|1e-3|nan|16777216t|1e30k|8 1",
    );
}

#[test]
fn times() {
    let cases = [
        (
            "20|20s|20 S|20000ms|20000000.00us|2e10ns",
            Some(Duration::from_secs(20)),
        ),
        ("2m|2 min", Some(Duration::from_secs(120))),
        ("1.65e-6|1.65us|1.65µs", Some(Duration::from_nanos(1650))),
        ("inf|1e300", None),
    ];
    check(Time::duration, &cases, "|s|-1s|-0|5 days|nan|1,5s");
}

#[test]
fn bandwidths_tell_bits_from_bytes() {
    let cases = [
        (
            "1GBs|1024.00MBps|1 gB/s|1GiB/s|8Gbps|8gbs",
            f64::from(1 << 30),
        ),
        ("8bps|1Bs", 1.0),
        ("inf", f64::INFINITY),
    ];
    check(
        Bandwidth::bytes_per_second,
        &cases,
        "|100|100G|100GB|-1GBs|1XBs",
    );
}

#[test]
fn lists() {
    use AllocMethod::{Heap, MemoryDomain, Thp};
    let cases = [
        (
            "md:sysv,thp,md:*,heap|MD , Thp,md: x,HEAP,",
            vec![MemoryDomain, Thp, MemoryDomain, Heap],
        ),
        ("", vec![]),
    ];
    check(|list: Vec<AllocMethod>| list, &cases, "heap,stack|heap:x");

    let chosen = |list: AllowList| [list.allows("tcp"), list.allows_any(&["shm", "sm"])];
    let cases = [
        ("all|ALL|tcp,all|TCP , sm|^rc|^", [true, true]),
        ("tcp|^SM|^ shm, ^rc", [true, false]),
        ("|^all|tc|^tcp,sm", [false, false]),
    ];
    check(chosen, &cases, "tcp,^sm|tcp sm");
}

#[test]
fn port_ranges() {
    let cases = [("0", 0..=0), ("5000-5010|5000 - 5010", 5000..=5010)];
    check(
        |range: PortRange| range.ports(),
        &cases,
        "|65536|9-8|1-|-1|1-2-3",
    );
}

#[test]
fn thresholds() {
    let cases = [
        ("8k|intra:8k,inter:8192", [Some(8192); 2]),
        (
            "intra:8k,inter:auto|INTRA : 8K|8k,inter:auto|inter:auto,8k",
            [Some(8192), None],
        ),
        ("auto", [None; 2]),
        ("inf,intra:0", [Some(0), Some(usize::MAX)]),
    ];
    check(
        |t: Threshold| [t.get(true), t.get(false)],
        &cases,
        "|8,192|local:8k|intra:|intra:1,intra:2",
    );
}

fn reads_back<T: Value + ToString + PartialEq>(text: &str) -> bool {
    T::parse(text).is_none_or(|value| T::parse(&value.to_string()) == Some(value))
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn a_size_is_its_number_times_its_unit(
        number in 0..1usize << 24, power in 0..4usize, gap in " {0,2}", tail in "(|b|B|iB)", upper: bool,
    ) {
        let text = format!("{number}{gap}{}{tail}", ["k", "m", "g", "t"][power]);
        let text = if upper { text.to_uppercase() } else { text };
        prop_assert_eq!(Size::parse(&text), Some(Size(number << (10 * (power + 1)))));
        prop_assert!(reads_back::<Size>(&text));
    }

    #[test]
    fn any_text_is_refused_or_reads_back(
        text in r"[-^ ]?[0-9]{0,20}([.e-][0-9]{1,3})? ?(k|T|ms|ns|h|GBs|bps|inf|auto|\PC{0,3})",
    ) {
        prop_assert!(reads_back::<Auto<Size>>(&text) && reads_back::<Count>(&text));
        prop_assert!(reads_back::<PortRange>(&text) && reads_back::<AllowList>(&text));
        prop_assert!(reads_back::<Bandwidth>(&text));
        if let Some(time) = Time::parse(&text) {
            let again = Time::parse(&time.to_string()).unwrap();
            prop_assert_eq!(again.duration().is_some(), time.duration().is_some());
        }
    }
}
