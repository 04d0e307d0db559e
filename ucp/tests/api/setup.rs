//! Settings, addresses, and what an endpoint says of itself.

use ucp::{Address, Config, Context, Status, Worker};

use crate::harness::*;

on_every_route!(an_endpoint_names_and_explains_its_route);
between_workers!(many_workers_connect_to_each_other);
once!(
    bad_settings_name_the_key_and_the_remedy,
    damaged_addresses_are_refused,
    the_fastest_transport_wins,
    a_peer_with_no_common_transport_is_explained,
);

fn an_endpoint_names_and_explains_its_route(route: Route) {
    let pair = Pair::new(route);
    let (transports, text) = (pair.ab.transports(), pair.ab.explain());
    assert_eq!(transports[0], route.lane());
    assert_eq!(text.contains("shared copy"), route == Route::Cma, "{text}");
    assert_eq!(transports.contains(&"cma"), route == Route::Cma);
    assert!(transports.iter().all(|name| text.contains(name)), "{text}");
    assert!(
        text.contains("eager") && text.contains("rendezvous"),
        "{text}"
    );
    assert!(route == Route::Cma || text.contains("UCX_TLS"), "{text}");
}

fn many_workers_connect_to_each_other(route: Route) {
    // An emulated guest takes long to make 112 queue pairs.
    let context = route.context(&[("RC_CONNECT_TIMEOUT", "60s")]);
    let workers = [0; 8].map(|_| Worker::new(&context).unwrap());
    let (mut endpoints, mut receives) = (Vec::new(), Vec::new());
    for (from, sender) in (0..).zip(&workers) {
        for (to, receiver) in (0..).zip(&workers).filter(|&(to, _)| to != from) {
            let (endpoint, tag) = (sender.connect(&receiver.address()).unwrap(), from * 8 + to);
            endpoint.send(tag, pattern(tag, 50_000)).start().detach();
            receives.push(receiver.recv(tag, vec![0; 50_000]).start());
            endpoints.push(endpoint);
        }
    }
    until(|| {
        workers.iter().for_each(|worker| _ = worker.progress());
        receives.iter().all(|receive| receive.is_done())
    });
    for got in receives.into_iter().map(|receive| receive.wait().unwrap()) {
        assert_same(got.bytes(), &pattern(got.tag, 50_000));
    }
}

fn bad_settings_name_the_key_and_the_remedy() {
    let error = |key, value| Config::default().set(key, value).unwrap_err().to_string();
    let text = error("RNDV_THRESH", "8 kilos");
    assert!(
        ["UCX_RNDV_THRESH", "8 kilos", "expected"]
            .iter()
            .all(|it| text.contains(it)),
        "{text}"
    );
    assert!(error("RNDV_TRESH", "8k").contains("did you mean UCX_RNDV_THRESH"));

    let config = Config::default().set(" ucx_tls ", " Pigeon ").unwrap();
    let text = Context::with_config(config).unwrap_err().to_string();
    assert!(
        text.to_lowercase().contains("pigeon") && text.contains("tcp"),
        "{text}"
    );
    assert!(
        Config::from_file("/no/such/file.toml")
            .unwrap_err()
            .to_string()
            .contains("file.toml")
    );
}

fn damaged_addresses_are_refused() {
    let address = Route::Shm.worker().address();
    let bytes = address.as_bytes();
    assert_eq!(Address::from_bytes(bytes).unwrap(), address);
    let refusal = |bytes: &[u8]| Address::from_bytes(bytes).unwrap_err().status();
    assert!((0..bytes.len()).all(|len| refusal(&bytes[..len]) == Status::InvalidAddress));
    let mut newer = bytes.to_vec();
    newer[3] += 1;
    assert_eq!(refusal(&newer), Status::VersionMismatch);
}

fn the_fastest_transport_wins() {
    let workers = [0; 2].map(|_| Worker::new(&context(&[])).unwrap());
    let lane = |to: &Worker| workers[0].connect(&to.address()).unwrap().transports()[0];
    assert_eq!([lane(&workers[0]), lane(&workers[1])], ["self", "shm"]);
    assert_eq!(lane(&Route::Tcp4.worker()), "tcp");
}

fn a_peer_with_no_common_transport_is_explained() {
    let (here, there) = (Route::Shm.worker(), Route::Tcp4.worker());
    let error = here.connect(&there.address()).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    let text = error.to_string();
    assert!(text.contains("shm") && text.contains("tcp"), "{text}");
}
