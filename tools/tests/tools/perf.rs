//! ferrux-perf's tests, flags and output.

use serde_json::Value;

use crate::support::{Tool, column, perf};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const MESSAGES: &str =
    "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_am_lat ucp_am_bw stream_lat stream_bw";
const ONE_SIDED: &str = "ucp_put_lat ucp_put_bw ucp_get";

/// A short run that checks every message.
fn verified(flags: &str) -> Tool {
    perf(&format!("--verify -w 3 -n 9 {flags}"))
}

#[track_caller]
fn results(tool: Tool) -> Value {
    let results = tool.json()["results"].take();
    let iterations = column(&results, "iterations");
    assert!(!iterations.is_empty() && iterations.iter().all(|count| count == 9));
    results
}

#[track_caller]
fn on_every_path(flags: &str) {
    for transport in TRANSPORTS {
        results(verified(&format!("--local {flags}")).env("UCX_TLS", transport));
    }
    results(verified(&format!("-l {flags}")));
}

#[test]
fn message_tests_deliver_every_byte() {
    for test in MESSAGES.split(' ') {
        on_every_path(&format!("-t {test} --sweep 1,4k,20001,300k"));
    }
    on_every_path("-t tag_bw -s 0");
    on_every_path("-t ucp_am_lat -s 0");
}

#[test]
fn one_sided_tests_deliver_every_byte() {
    for test in ONE_SIDED.split(' ') {
        on_every_path(&format!("-t {test} --sweep 1,4k,300k"));
        on_every_path(&format!("-t {test} --sweep 1,4k,300k --heap"));
    }
}

#[test]
fn list_tests_deliver_every_block() {
    for test in ["ucp_put_list", "ucp_get_list"] {
        on_every_path(&format!("-t {test} -s 100:2000,20k"));
        on_every_path(&format!("-t {test} -s 1k:100 --heap"));
    }
}

#[test]
fn atomic_tests_count_every_operation() {
    for test in ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"] {
        on_every_path(&format!("-t {test} --sweep 4,8"));
        on_every_path(&format!("-t {test} --heap -O 4"));
    }
}

#[test]
fn the_flags_of_ucx_perftest_work() {
    for flags in [
        "-t tag_bw -C -U -O 3 --sweep 8,300k --heap",
        "-t tag_lat -E sleep -I -e --sweep 8,300k",
        "-t ucp_put_bw -E sleep -z -B --heap",
        "-t tag_bw -M multi -T 2",
        "-t tag_sync_bw -D iov,iov -s 7,0,9k,100k -i 128k",
        "-t tag_lat -D contig,iov -s 100:3",
        "-t ucp_put_lat -D iov -s 16,48",
        "-t ucp_am_bw -H 8000 -y -D iov,iov -s 10:2 --sweep 10,200k",
        "-t stream_bw -r recv_data --sweep 3,100k",
        "-t stream_lat -D iov,iov -s 1k:20 -M serialized -R 99",
    ] {
        on_every_path(flags);
    }
}

#[test]
fn long_runs_fill_the_queues() {
    for test in MESSAGES
        .split(' ')
        .chain(ONE_SIDED.split(' '))
        .filter(|it| !it.ends_with("lat"))
    {
        for transport in TRANSPORTS {
            let tool = perf(&format!("--local -t {test} -s 1000 -n 3000 -O 500 -w 0"));
            let report = tool.env("UCX_TLS", transport).json();
            assert_eq!(report["results"][0]["iterations"], 3000);
        }
    }
}

#[test]
fn gpu_memory_goes_both_ways() {
    for memory in ["cuda", "host,cuda", "CUDA,host", "cuda-managed"] {
        for test in [
            "tag_lat",
            "tag_bw",
            "ucp_am_bw",
            "stream_bw",
            "ucp_put_lat --write_with_imm",
            "ucp_get",
        ] {
            for transports in ["shm,cuda", "tcp,cuda_copy"] {
                let tool = verified(&format!("--local -t {test} -m {memory} --sweep 8,300k"));
                results(tool.with_gpu().env("UCX_TLS", transports));
            }
        }
    }
    results(verified("--local -t ucp_put_list -m cuda -s 1k:100").with_gpu());
    results(verified("--local -t put_bw -x cuda_ipc -m cuda -s 64k").with_gpu());
    verified("--local -m cuda").fails("cuda memory is not available");
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn transport_tests_run_on_stand_in_cards() {
    for transport in ["rc_verbs", "ud_verbs", "rc_mlx5", "DC", "ud_x"] {
        let tool = verified(&format!(
            "-l -t am_bw -x {transport} -d mlx5_0:1 --sweep 8,4k"
        ));
        let rows = results(tool.with_cards());
        assert_eq!(column(&rows, "size"), [8, 4096]);
    }
}

#[test]
fn transport_tests_deliver_every_byte() {
    for (peer, transport) in [
        ("--local", "posix -d memory"),
        ("--local", "TCP -d lo"),
        ("-l", "self"),
    ] {
        for test in ["am_lat", "am_bw"] {
            results(verified(&format!(
                "{peer} -t {test} -x {transport} --sweep 8,4k"
            )));
            results(verified(&format!(
                "{peer} -t {test} -x {transport} -D bcopy -s 100k"
            )));
        }
    }
    for test in ["put_lat", "put_bw", "get", "get_bw"] {
        let results = results(verified(&format!(
            "--local -t {test} -x cma -D zcopy --sweep 1,100k"
        )));
        assert_eq!(column(&results, "transport"), ["cma"; 2]);
    }
}

#[test]
fn csv_has_the_columns_of_ucx_perftest() {
    let output = perf("--local -t tag_lat -s 1k -n 50 -w 1 -f -v").succeeds();
    let (header, row) = output.trim_end().split_once('\n').unwrap();
    assert_eq!(
        header,
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    );
    let cells = Vec::from_iter(row.split(',').map(|cell| cell.parse::<f64>().unwrap()));
    let [iterations, _, _, latency, _, bandwidth, _, rate] = cells[..] else {
        panic!("{row}");
    };
    assert_eq!(iterations, 50.0);
    assert!((1e6 / latency - rate).abs() <= 1.0 + rate / 50.0, "{row}");
    assert!((rate / 1024.0 - bandwidth).abs() < 0.01, "{row}");
}

#[test]
fn a_sweep_shows_the_protocol_of_each_size() {
    let sweep = |flags| perf(flags).env("UCX_RNDV_THRESH", "4k");
    let report = sweep("--local --sweep 1k..8k --time 1ms").json();
    assert_eq!(column(&report["results"], "size"), [1024, 2048, 4096, 8192]);
    let protocols = column(&report["results"], "protocol");
    assert!(
        protocols[0] == protocols[1] && protocols[1] != protocols[2],
        "{protocols:?}"
    );

    let table = sweep("--local --sweep 4k -n 1").succeeds();
    assert!(table.contains(protocols[2].as_str().unwrap()), "{table}");
}

#[test]
fn a_list_of_threads_shows_the_scaling() {
    let results = results(verified("--local -t tag_bw -T 1,3"));
    assert_eq!(column(&results, "threads"), [1, 3]);
    assert!(results[0]["scaling"].is_null() && results[1]["scaling"].is_f64());
}

#[test]
fn batch_files_multiply_and_their_names_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let tests = file(
        "tests",
        "\u{feff}# Two tests\r\n=1+1 -t TAG_LAT\r\n\r\n  a,\"b -t tag_bw # why\r\n",
    );
    let sizes = file("sizes", "small -s 8 -n 4\nlarge\t-s 1K");
    let output = perf("-l -n 2 -f -v -b")
        .arg(&tests)
        .arg("-b")
        .arg(sizes)
        .succeeds();
    let starts = [
        "tests,sizes,iterations,",
        "'=1+1,small,4,",
        "'=1+1,large,2,",
        "\"a,\"\"b\",small,4,",
        "\"a,\"\"b\",large,2,",
    ];
    assert_eq!(output.lines().count(), starts.len());
    assert!(
        output
            .lines()
            .zip(starts)
            .all(|(line, start)| line.starts_with(start)),
        "{output}"
    );

    perf("-l -b")
        .arg(file("bad", "a -t tag_lat\nb -s lots"))
        .fails("line 2: invalid value 'lots'");
    perf("-l -b")
        .arg(file("odd", "word -t ucp_add -s 3"))
        .fails("batch test word: ucp_add takes");
    perf("-l -b")
        .arg(file("empty", "# nothing"))
        .fails("it has no tests");
    perf("-l -b")
        .arg(file("long", &"a\n".repeat(600_000)))
        .fails("longer than 1 MiB");
    perf("-l -b")
        .arg(folder.path().join("absent"))
        .fails("absent: No such file");
}

#[test]
fn bad_input_is_refused_with_its_reason() {
    for (flags, reason) in [
        ("-l", "name a test"),
        ("--local -t tag", "expected one of tag_lat, tag_bw"),
        ("--local -t fadd", "use ucp_add"),
        ("--local -s 8x", "expected a size"),
        ("--local -s 1:99999999999", "at most 1048576 pieces"),
        ("--local -s 1t", "at most 256 GiB"),
        ("--local -s 256g -T 256", "the buffers need"),
        ("--local -s 8,8 -i 4", "-i 4 is shorter"),
        ("--local -n many", "expected a whole number"),
        ("--local -T 0", "1 or more"),
        ("--local -T 1000", "from 1 to 256 threads"),
        ("--local -R 101", "from 0 to 100"),
        ("--local -H 9000", "-H takes at most"),
        ("--local -m gaudi", "expected one of host, cuda"),
        ("--local -c 0,1023", "cannot run on CPU 1023"),
        ("--local --sweep 4k..8", "smaller size first"),
        ("--local -D short", "takes -D contig or iov"),
        ("--local -x shm", "set UCX_TLS"),
        ("--local -t ucp_get -s 0", "1 or more"),
        ("--local -t am_lat", "needs a transport"),
        (
            "--local -t am_lat -x pigeon",
            "there is no transport \"pigeon\"",
        ),
        (
            "--local -t am_lat -x shm -d disk",
            "shm has no device \"disk\"",
        ),
        ("--local -t am_lat -x shm -s 1M", "use -D bcopy"),
        ("--local -t am_lat -x cma", "carries no messages"),
        ("--local -t put_bw -x tcp", "has no put or get"),
        ("--local -l", "cannot be used with"),
        ("--local -v --json", "cannot be used with"),
    ] {
        perf(flags).fails(reason);
    }
    perf("--local")
        .env("UCX_RNDV_THRESH", "big")
        .fails("UCX_RNDV_THRESH");
    perf("--local")
        .env("UCX_TLS", "self")
        .fails("cannot connect to the peer");
}

#[test]
fn matching_reports_each_depth() {
    let report = perf("matching --depths 1,3000 -n 200").json();
    assert_eq!(column(&report["matching"], "depth"), [1, 3000]);
    assert!(report["matching"][1]["unexpected_masked_ns"].as_f64() > Some(0.0));
    perf("matching --depths 99999999").fails("at most 10000000");
}

#[test]
fn startup_adds_the_context_and_the_worker() {
    let report = perf("startup -n 1").json();
    let ms = |part: &str| report["startup"][part]["ms"]["median"].as_f64().unwrap();
    assert!((ms("context") + ms("worker") - ms("total")).abs() < 1e-6);
    assert!(report["startup"]["total"]["resident_kib"]["median"].as_f64() > Some(0.0));
}
