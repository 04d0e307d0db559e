//! Finding the other process, and pinning this one.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferrux_tools::say;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use serde_json::Value;

use crate::args::PeerArgs;
use crate::control::Control;

/// A child process that does not outlive its handle.
pub struct Reaped(pub Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn this_program() -> Result<Command> {
    let path = std::env::current_exe().context("cannot find this program's file")?;
    Ok(Command::new(path))
}

/// Runs [`this_program`] against a peer of its own, and returns the rows of its report.
pub fn run_locally(mut command: Command) -> Result<Value> {
    let output = command.args(["--local", "--json"]).output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(serde_json::from_slice::<Value>(&output.stdout)?["results"].take())
}

/// Waits for one client.
pub fn accept(args: &PeerArgs) -> Result<Control> {
    if args.local_peer {
        return Control::new(io::stdin().as_fd().try_clone_to_owned()?, args.timeout);
    }
    let any: IpAddr = match args.ipv6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    };
    let (ip, port) = (args.bind.unwrap_or(any), args.port);
    let listener = TcpListener::bind((ip, port))
        .with_context(|| format!("cannot listen on {ip} port {port} (-p picks another)"))?;
    say!("Waiting for connection on {}...", listener.local_addr()?)?;
    let (stream, client) = listener.accept().context("cannot accept a client")?;
    say!("Accepted connection from {client}")?;
    greet(stream, args)
}

pub fn connect(server: &str, args: &PeerArgs) -> Result<Control> {
    let (host, port) = (server.trim().trim_matches(['[', ']']), args.port);
    let found = (host, port).to_socket_addrs();
    let mut addresses = Vec::from_iter(found.with_context(|| format!("cannot find {host:?}"))?);
    addresses.sort_by_key(|address| address.is_ipv6() != args.ipv6);
    let mut failure = anyhow!("it has no address");
    for address in addresses {
        match TcpStream::connect_timeout(&address, args.timeout) {
            Ok(stream) => return greet(stream, args),
            Err(error) => failure = error.into(),
        }
    }
    bail!(
        "cannot reach {host} port {port}: {failure}; \
         start `ferrux-perf -p {port}` there first, or use --local"
    )
}

fn greet(stream: TcpStream, args: &PeerArgs) -> Result<Control> {
    stream.set_nodelay(true)?;
    Control::new(stream.into(), args.timeout)
}

/// Starts a server on these CPUs, or on any if there are none.
pub fn start_local(cpus: &[usize], args: &PeerArgs) -> Result<(Control, Reaped)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = this_program()?;
    command
        .arg("--local-peer")
        .arg(format!("--timeout={}ms", args.timeout.as_millis()))
        .env("UCX_WARN_UNUSED_ENV_VARS", "n")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null());
    if !cpus.is_empty() {
        command.args(["-c", &cpu_list(cpus)]);
    }
    let child = Reaped(command.spawn().context("cannot start the peer")?);
    // It holds the peer's end of the socket, which would hide the peer's death.
    drop(command);
    Ok((Control::new(ours.into(), args.timeout)?, child))
}

pub fn cpu_list(cpus: &[usize]) -> String {
    Vec::from_iter(cpus.iter().map(usize::to_string)).join(",")
}

/// The client's and the server's shares. A single CPU serves both.
pub fn split_cpus(cpus: &[usize]) -> (&[usize], &[usize]) {
    match cpus.len() {
        1 => (cpus, cpus),
        len => cpus.split_at(len / 2),
    }
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).context("cannot read the CPU affinity")?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect())
}

/// Confines this thread, and those that it starts, to `cpus` if there are any.
pub fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    if sched_setaffinity(None, &set).is_err() {
        let (wanted, allowed) = (cpu_list(cpus), cpu_list(&allowed_cpus()?));
        bail!("cannot run on CPU {wanted}; give -c some of {allowed}");
    }
    Ok(())
}
