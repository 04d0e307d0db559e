//! Whom a listener lets in.

use std::fs;

use tempfile::NamedTempFile;
use ucp::{Endpoint, Status, Worker};

use crate::harness::*;
use crate::memory::descriptors;

between_workers!(only_a_client_with_the_same_key_is_announced);
once!(
    a_bad_key_file_is_explained,
    clients_beyond_the_limit_are_rejected,
    silent_callers_make_room_and_slow_clients_call_again,
);

const KEY: &str = "correct horse battery staple";

/// A worker with this text in its key file.
struct Keyed {
    worker: Worker,
    _file: NamedTempFile,
}

fn keyed(route: Route, key: Option<&str>) -> Keyed {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, key.unwrap_or_default()).unwrap();
    let path = key.map_or("", |_| file.path().to_str().unwrap());
    let worker = Worker::new(&route.context(&[("LISTENER_KEY_FILE", path)])).unwrap();
    Keyed {
        worker,
        _file: file,
    }
}

fn only_a_client_with_the_same_key_is_announced(route: Route) {
    let from_windows = format!("{KEY}\r\n");
    for (ours, theirs, refusal) in [
        (Some(KEY), Some(&from_windows[..]), None),
        (
            Some(KEY),
            Some("correct horse battery stable"),
            Some("differs"),
        ),
        (Some(KEY), None, Some("requires a key")),
        (None, Some(KEY), Some("has no key")),
    ] {
        let (server, client) = (keyed(route, ours), keyed(route, theirs));
        let (server, client) = (&server.worker, &client.worker);
        let listener = server.listen(route.socket()).unwrap();
        let endpoint = client.dial(listener.local_addr()).unwrap();
        let (send, mut accepted) = (endpoint.send_sync(1, "hello").start(), Vec::new());
        let receive = server.recv(1, vec![0; 5]).start();
        until(|| {
            let _ = (server.progress(), client.progress());
            let incoming = listener.incoming().now();
            accepted.extend(incoming.map(|it| server.accept(it.unwrap()).unwrap()));
            send.is_done()
        });
        let expected = refusal.map_or(Ok(()), |_| Err(Status::AccessDenied));
        assert_eq!(status(send.wait()), expected);
        assert_eq!(accepted.len(), usize::from(refusal.is_none()));
        assert_eq!(receive.is_done(), refusal.is_none());
        let text = endpoint.explain();
        let named = text.contains(&listener.local_addr().to_string());
        assert!(
            refusal.is_none_or(|why| text.contains(why) && named),
            "{text}"
        );
    }
}

fn a_bad_key_file_is_explained() {
    let missing = context(&[("LISTENER_KEY_FILE", "/no/such/key")]);
    let sized = ["", "short\n", &"long".repeat(2000)].map(|key| keyed(Route::Tcp4, Some(key)));
    let missing = Worker::new(&missing).unwrap();
    for worker in sized.iter().map(|it| &it.worker).chain([&missing]) {
        let text = worker.listen("127.0.0.1:0").unwrap_err().to_string();
        assert!(text.contains("UCX_LISTENER_KEY_FILE"), "{text}");
    }
}

fn clients_beyond_the_limit_are_rejected() {
    let context = Route::Tcp4.context(&[("LISTENER_MAX_WAITING", "3")]);
    let [server, client] = [0; 2].map(|_| Worker::new(&context).unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let mut all: Vec<Endpoint> = Vec::new();
    for round in 1..=2 {
        all.extend((0..5).map(|_| client.dial(listener.local_addr()).unwrap()));
        let is_rejected = |it: &&Endpoint| it.ended().now() == Some(Status::Rejected);
        until(|| {
            let _ = (server.progress(), client.progress());
            all.iter().filter(is_rejected).count() == 2 * round
        });
        // Answering them makes room.
        let waiting = std::iter::from_fn(|| listener.incoming().now());
        let accepted: Vec<_> = waiting.map(|it| server.accept(it.unwrap())).collect();
        assert_eq!(accepted.len(), 3);
    }
}

fn silent_callers_make_room_and_slow_clients_call_again() {
    const CLIENTS: usize = 300;
    alone(|| {
        let [server, client] = [0; 2].map(|_| keyed(Route::Tcp4, Some(KEY)));
        let (server, client) = (&server.worker, &client.worker);
        let listener = server.listen("127.0.0.1:0").unwrap();
        let dial = |_| client.dial(listener.local_addr()).unwrap();
        let endpoints: Vec<_> = (0..CLIENTS).map(dial).collect();

        // Their worker makes no progress, so they say nothing.
        let (before, mut most) = (descriptors(), 0);
        until(|| {
            server.progress();
            let held = descriptors() - before;
            most = held.max(most);
            held < most && held <= 256
        });

        let flushes: Vec<_> = endpoints.iter().map(|it| it.flush().start()).collect();
        let mut accepted = Vec::new();
        until(|| {
            let _ = (server.progress(), client.progress());
            let incoming = listener.incoming().now();
            accepted.extend(incoming.map(|it| server.accept(it.unwrap()).unwrap()));
            flushes.iter().all(|flush| flush.is_done())
        });
        assert!(flushes.into_iter().all(|flush| flush.wait().is_ok()));
        assert_eq!(accepted.len(), CLIENTS);
    });
}
