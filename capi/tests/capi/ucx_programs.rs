//! UCX's own tools, unmodified, with Ferrux preloaded; and its examples, built against our header.

use std::fs;
use std::path::Path;

use crate::support::{Library, Printed, bounded, run, scratch, source};

const TRANSPORTS: [&str; 2] = ["self,sm", "tcp"];

/// What becomes of a server when its client has finished.
#[derive(Clone, Copy)]
enum Server {
    Exits,
    Stays,
}

/// Runs `program` as a server and, with the `client` arguments added, as its client.
fn pair(program: &Path, transports: &str, server: Server, both: &str, client: &str) -> Printed {
    let mut command = bounded("unshare", transports);
    command
        .args(["--map-root-user", "--net"])
        .arg(source("tests/capi/pair.sh"));
    command.arg(match server {
        Server::Exits => "wait",
        Server::Stays => "stop",
    });
    command.arg(Library::Ferrux.file()).arg(client).arg(program);
    let printed = run(command.args(both.split_whitespace()));
    assert_eq!(printed.announcements(), 2, "{}", printed.err);
    printed
}

fn example(name: &str) -> std::path::PathBuf {
    Library::Ferrux.build(
        &Library::Ucx
            .prefix()
            .join(format!("share/ucx/examples/{name}.c")),
    )
}

/// Every UCP test, as lines of a batch file.
fn perftest_batch() -> Vec<String> {
    let messages = [
        "tag_lat",
        "tag_bw",
        "tag_sync_lat",
        "tag_sync_bw",
        "ucp_am_lat",
        "ucp_am_bw",
    ];
    let others = [
        "stream_lat",
        "stream_bw",
        "ucp_put_lat",
        "ucp_put_bw",
        "ucp_get",
    ];
    let mut tests = Vec::new();
    for size in [8, 4096, 1 << 20] {
        tests.extend(
            messages
                .iter()
                .chain(&others)
                .map(|test| format!("-t {test} -s {size}")),
        );
        // A line that ends in a bare flag makes ucx_perftest misread the next one.
        tests.push(format!("-t tag_bw -U -C -s {size}"));
        tests.push(format!("-t tag_bw -s {size},8,{size} -D iov"));
        tests.push(format!("-t stream_bw -s {size} -r recv_data"));
        tests.push(format!("-t ucp_am_bw -s {size} -H 100 -z -M multi"));
        tests.push(format!("-t tag_lat -I -E sleep -e -s {size}"));
    }
    for test in ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"] {
        tests.extend([4, 8].map(|size| format!("-t {test} -s {size}")));
    }
    (tests.iter().enumerate())
        .map(|(index, test)| format!("case{index} {test}\n"))
        .collect()
}

fn perftest(transports: &str) {
    let (batch, file) = (perftest_batch(), scratch(&format!("perftest-{transports}")));
    fs::write(&file, batch.concat()).unwrap();
    let options = format!("-n 20 -w 2 -f -v -b {}", file.display());
    let program = Library::Ucx.prefix().join("bin/ucx_perftest");
    let printed = pair(&program, transports, Server::Exits, &options, "127.0.0.1");
    let rows = printed
        .out
        .lines()
        .filter(|line| line.trim_start().starts_with("case"));
    assert_eq!(rows.count(), batch.len(), "{}", printed.out);
}

with_ucx! {
    fn perftest_passes_on_shared_memory() {
        perftest(TRANSPORTS[0]);
    }

    fn perftest_passes_on_tcp() {
        perftest(TRANSPORTS[1]);
    }

    fn io_demo_passes() {
        let program = Library::Ucx.prefix().join("bin/io_demo");
        for (transports, mode) in TRANSPORTS.into_iter().flat_map(|t| [(t, ""), (t, "-A")]) {
            let options = format!("-q -d 512:524288 -o read,write -i 100 -w 16 {mode}");
            let printed = pair(&program, transports, Server::Stays, &options, "127.0.0.1");
            assert!(printed.out.contains("Client exit with status 'OK'"), "{}", printed.out);
        }
    }

    fn hello_world_passes() {
        let program = example("ucp_hello_world");
        for transports in TRANSPORTS {
            for mode in ["", "-w", "-f", "-s 1000000"] {
                let printed = pair(&program, transports, Server::Exits, mode, "-n 127.0.0.1");
                assert!(printed.out.contains("UCP TEST SUCCESS"), "{}", printed.out);
            }
        }
    }

    fn client_server_passes() {
        let program = example("ucp_client_server");
        for transports in TRANSPORTS {
            for api in ["tag", "stream", "am"] {
                for size in ["", "-s 100000 -v 3"] {
                    let options = format!("-c {api} {size}");
                    let printed = pair(&program, transports, Server::Stays, &options, "-a 127.0.0.1");
                    assert!(printed.out.contains("received FIN message"), "{}", printed.out);
                }
            }
        }
    }
}
