//! The C programs in `tests/programs`. Each checks its own results and prints them; with UCX
//! installed, both libraries must print the same.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::{ANNOUNCEMENT, Library, Printed, bounded, run, source};

/// Both libraries prefer shared memory, but UCX's listeners need TCP beside it.
const TRANSPORTS: [&str; 2] = ["self,sm,tcp", "tcp"];

fn build(library: Library, name: &str) -> PathBuf {
    library.build(&source(&format!("tests/programs/{name}.c")))
}

fn on_each_transport(library: Library, name: &str) -> [Printed; 2] {
    let program = build(library, name);
    TRANSPORTS.map(|transports| {
        let printed = run(&mut bounded(&program, transports));
        assert_eq!(
            printed.announcements(),
            usize::from(library == Library::Ferrux)
        );
        printed
    })
}

macro_rules! on_both {
    ($($name:ident),*) => {$(
        mod $name {
            use super::*;

            static OURS: LazyLock<[Printed; 2]> =
                LazyLock::new(|| on_each_transport(Library::Ferrux, stringify!($name)));

            #[test]
            fn passes() {
                assert!(OURS.iter().all(|printed| printed.out.ends_with("done\n")));
            }

            with_ucx! {
                fn prints_what_ucx_prints() {
                    let theirs = on_each_transport(Library::Ucx, stringify!($name));
                    for (ours, theirs) in OURS.iter().zip(theirs) {
                        ours.out.lines().zip(theirs.out.lines()).for_each(|(a, b)| assert_eq!(a, b));
                        assert_eq!(ours.out, theirs.out);
                    }
                }
            }
        }
    )*};
}

on_both!(
    setup, tags, datatypes, active, streams, memory, sockets, threads
);

#[test]
fn what_only_ferrux_does_works() {
    for printed in on_each_transport(Library::Ferrux, "beyond") {
        assert!(printed.out.ends_with("done\n"));
        let logged = "beyond.c:7 text -3 1.50 1 2 3 4 5 6 7 8 9.5 18446744073709551615\n";
        assert!(printed.err.contains(logged), "{}", printed.err);
    }
}

#[test]
fn short_cuts_leave_device_memory_alone() {
    let mut command = bounded(build(Library::Ferrux, "devices"), "self,sm,cuda_copy");
    let printed = run(command.env(gpu_tests::LIBRARY_SETTING, gpu_tests::library()));
    assert!(printed.out.ends_with("done\n"));
}

#[test]
fn ferrux_names_itself_when_asked() {
    let program = build(Library::Ferrux, "identity");
    let printed = run(bounded(&program, "tcp").env("FERRUX_ANNOUNCE", " Yes"));
    let (pid, report) = printed.out.split_once('\n').unwrap();
    assert_eq!(printed.err, format!("{ANNOUNCEMENT}{pid}\n"));
    let name = concat!("answered by Ferrux ", env!("CARGO_PKG_VERSION"));
    assert_eq!(report.matches(name).count(), 4, "{report}");
    assert!(report.lines().all(|line| line.starts_with('#')), "{report}");

    assert_eq!(
        run(bounded(&program, "tcp").env("FERRUX_ANNOUNCE", "n")).err,
        ""
    );
    assert_eq!(
        run(bounded(&program, "tcp").env_remove("FERRUX_ANNOUNCE")).err,
        ""
    );
}
