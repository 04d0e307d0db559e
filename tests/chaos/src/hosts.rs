//! Hosts of our own making: network namespaces on one bridge, each with a boot id of its own.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, thread, time::Duration};

const INSIDE: &str = "FERRUX_CHAOS_ISOLATED";

/// Each namespace lasts as long as its keeper, which ends with its input.
pub struct Hosts(Vec<Child>);

fn run(words: &str) -> String {
    let output = Command::new("env").args(words.split(' ')).output().unwrap();
    assert!(output.status.success(), "{words}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

impl Hosts {
    /// Starts this program over in namespaces of its own, so that nothing leaves them.
    pub fn new(count: usize) -> Self {
        if env::var_os(INSIDE).is_none() {
            let error = Command::new("unshare")
                .args(["--map-root-user", "--net", "--mount"])
                .arg(env::current_exe().unwrap())
                .args(env::args_os().skip(1))
                .env(INSIDE, "1")
                .exec();
            panic!("cannot run unshare: {error}");
        }
        run("ip link add hub up type bridge");
        let hosts = Self((0..count).map(|_| keeper()).collect());
        for (host, keeper) in hosts.0.iter().enumerate() {
            let (there, pid) = (hosts.enter(host).join(" "), keeper.id());
            run(&format!(
                "ip link add port{host} type veth peer name wire netns {pid}"
            ));
            run(&format!("ip link set port{host} up master hub"));
            run(&format!(
                "{there} ip address add 10.0.0.{}/24 dev wire",
                host + 1
            ));
            // Peers must pass over an address that leads nowhere, and one that every host has.
            run(&format!(
                "{there} ip link add dead type veth peer name double"
            ));
            run(&format!(
                "{there} ip address add 10.0.1.{}/24 dev dead",
                host + 1
            ));
            run(&format!("{there} ip address add 10.0.2.1/24 dev double"));
            for device in ["lo", "wire", "dead", "double"] {
                run(&format!("{there} ip link set {device} up"));
            }
            while run(&format!("{there} ip link")).matches("state UP").count() < 3 {
                thread::sleep(Duration::from_millis(10));
            }
        }
        hosts
    }

    /// The command that runs its further arguments on a host.
    pub fn enter(&self, host: usize) -> Vec<String> {
        let target = format!("--target={}", self.0[host].id());
        ["nsenter", &target, "--net", "--mount"]
            .map(Into::into)
            .into()
    }

    /// A host that is cut off keeps its carrier, so that nothing tells either side.
    pub fn cut(&self, host: usize, cut: bool) {
        let place = if cut { "nomaster" } else { "master hub" };
        run(&format!("ip link set port{host} {place}"));
    }
}

fn keeper() -> Child {
    let script = "set -e; id=$(mktemp); cat /proc/sys/kernel/random/uuid >$id; \
                  mount --bind $id /proc/sys/kernel/random/boot_id; rm $id; echo ready; exec cat";
    let mut keeper = Command::new("unshare")
        .args(["--net", "--mount", "sh", "-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(keeper.stdout.as_mut().unwrap())
        .lines()
        .next();
    assert!(line.is_some(), "cannot make a host");
    keeper
}
