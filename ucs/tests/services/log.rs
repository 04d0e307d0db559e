use std::sync::mpsc::{self, Sender};
use std::{fs, process};

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use ucs::log::{self, Level, LogConfig};

use crate::settings::{TABLES, from_env};

/// Passes on each event's level and message.
struct Host(Sender<String>);

impl Subscriber for Host {
    fn event(&self, event: &Event<'_>) {
        event.record(
            &mut |_: &tracing::field::Field, message: &dyn std::fmt::Debug| {
                self.0
                    .send(format!("{} {message:?}", event.metadata().level()))
                    .unwrap();
            },
        );
    }
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

// One test, since the log's state belongs to the whole process.
#[test]
fn messages_reach_the_subscriber_or_else_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let template = format!("{}/%p.log", directory.path().display());
    log::init(
        &from_env(&[("UCX_LOG_LEVEL", "Info"), ("UCX_LOG_FILE", &template)])
            .read()
            .unwrap(),
    );
    assert!(log::enabled(Level::Diag) && !log::enabled(Level::Debug));

    ucs::info!("chose {}", "shm");
    let unwanted = || -> u8 { panic!("a disabled message was evaluated") };
    ucs::debug!("{}", unwanted());
    for round in 0..2 {
        ucs::warn_once!("round {round}");
        from_env(&[("UCX_TSL", "tcp")]).warn_unknown(TABLES);
    }
    from_env(&[("UCX_QUIET", "y"), ("UCX_WARN_UNUSED_ENV_VARS", "n")]).warn_unknown(TABLES);

    let (sender, events) = mpsc::channel();
    tracing::subscriber::with_default(Host(sender), || {
        ucs::error!("for the host");
        let file = directory.path().display().to_string();
        log::init(&LogConfig {
            file,
            ..LogConfig::default()
        });
    });
    assert_eq!(events.try_recv().unwrap(), "ERROR for the host");
    assert!(
        events
            .try_recv()
            .unwrap()
            .starts_with("WARN cannot open UCX_LOG_FILE")
    );

    let text = fs::read_to_string(directory.path().join(format!("{}.log", process::id()))).unwrap();
    let lines: Vec<_> = text
        .lines()
        .map(|line| line.split_once("] ferrux ").unwrap().1)
        .collect();
    let typo = "WARN  unknown setting: UCX_TSL (did you mean UCX_TLS?); `ferrux-info -f` lists the known ones";
    assert_eq!(lines, ["INFO  chose shm", "WARN  round 0", typo]);
}
