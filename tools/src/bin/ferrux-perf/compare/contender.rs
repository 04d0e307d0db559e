//! Runs one program as a server and its client, and reads the client's time.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::rows::Row;
use crate::peer::{Reaped, cpu_list, split_cpus};

pub enum Contender {
    /// This ucx_perftest.
    Ucx(PathBuf),
    /// This program.
    Ferrux,
    /// This ucx_perftest, on this libucp.
    Preloaded(PathBuf, PathBuf),
}

/// What is the same for every run.
pub struct Setting<'a> {
    pub cpus: &'a [usize],
    pub threads: usize,
    pub flags: &'a [String],
    pub timeout: Duration,
}

impl Contender {
    /// The microseconds for each message.
    pub fn time(&self, row: &Row, iterations: u64, setting: &Setting<'_>) -> Result<f64> {
        let deadline = Instant::now() + setting.timeout;
        let (_reservation, port) = reserve_port().context("cannot find a free TCP port")?;
        let [send, recv] = row.memory.map(|memory| memory.0);
        let start = |name, server: Option<&str>, cpus| {
            let mut command = self.command(row)?;
            let flags = format!(
                "-t {} -s {} -m {send},{recv} -n {iterations} -T {} -p {port} -c {} -f -v",
                row.test.name(),
                row.size,
                setting.threads,
                cpu_list(cpus),
            );
            command
                .args(server)
                .args(setting.flags)
                .args(flags.split(' '));
            Process::start(name, command)
        };
        let expired = || {
            let timeout = setting.timeout;
            ensure!(
                Instant::now() < deadline,
                "no result after {timeout:?}; --timeout waits longer"
            );
            Ok(())
        };

        let (client_cpus, server_cpus) = split_cpus(setting.cpus);
        let mut server = start("server", None, server_cpus)?;
        // Neither tool's client tries twice, and a probe would be taken for the client.
        while !is_listening(port)? {
            ensure!(
                !server.has_succeeded()?,
                "the server ended without listening"
            );
            expired()?;
            sleep(Duration::from_millis(2));
        }
        server.has_succeeded()?;
        let mut client = start("client", Some("127.0.0.1"), client_cpus)?;
        while !(client.has_succeeded()? & server.has_succeeded()?) {
            expired()?;
            sleep(Duration::from_millis(20));
        }

        if let Self::Preloaded(_, library) = self {
            for process in [&mut server, &mut client] {
                let announcement =
                    format!(": answering UCX calls in process {}", process.child.0.id());
                let ours =
                    |line: &str| line.starts_with("ferrux ") && line.ends_with(&announcement);
                ensure!(
                    process.output()?.lines().any(ours),
                    "{} did not answer the {}'s calls, so UCX would be compared with itself; \
                     give --preload Ferrux's libucp.so.0",
                    library.display(),
                    process.name
                );
            }
        }
        let output = client.output()?;
        let time = output
            .lines()
            .rev()
            .find_map(|line| microseconds(line, setting.threads));
        time.with_context(|| format!("the client printed no figures:\n{}", tail(&output)))
    }

    fn command(&self, row: &Row) -> Result<Command> {
        let mut command = match self {
            Self::Ucx(program) | Self::Preloaded(program, _) => Command::new(program),
            Self::Ferrux => crate::peer::this_program()?,
        };
        match self {
            Self::Ucx(_) => &mut command,
            Self::Ferrux => command.args(["--bind", "127.0.0.1"]),
            Self::Preloaded(_, library) => command
                .env("LD_PRELOAD", library)
                .env("FERRUX_ANNOUNCE", "y"),
        };

        let transports = match row.transport.as_str() {
            // Left to themselves, both libraries use shared memory within a host.
            "shm" => "all",
            "tcp" if !row.is_on_host() => "tcp,cuda_copy",
            other => other,
        };
        command
            .env("UCX_TLS", transports)
            .env("UCX_NET_DEVICES", "lo");
        Ok(command)
    }
}

/// The protocol that Ferrux picks for a row.
pub fn protocol(row: &Row, setting: &Setting<'_>) -> Result<String> {
    let ([send, recv], test) = (row.memory.map(|memory| memory.0), row.test.name());
    let flags = format!("-t {test} -s {} -m {send},{recv} -n 1 -w 0", row.size);
    let mut command = Contender::Ferrux.command(row)?;
    command.args(setting.flags).args(flags.split(' '));
    let results = crate::peer::run_locally(command)?;
    Ok(results[0]["protocol"].as_str().unwrap_or_default().into())
}

struct Process {
    name: &'static str,
    child: Reaped,
    /// Standard output and error. Unlike a pipe, it never fills up.
    output: File,
}

impl Process {
    fn start(name: &'static str, mut command: Command) -> Result<Self> {
        let output = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?);
        let child = command.spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self {
            name,
            child: Reaped(child),
            output,
        })
    }

    /// False while it runs, and an error if it failed.
    fn has_succeeded(&mut self) -> Result<bool> {
        let status: Option<ExitStatus> = self.child.0.try_wait()?;
        if let Some(status) = status.filter(|status| !status.success()) {
            bail!(
                "the {} failed ({status}):\n{}",
                self.name,
                tail(&self.output()?)
            );
        }
        Ok(status.is_some())
    }

    fn output(&self) -> Result<String> {
        let (mut file, mut bytes) = (&self.output, Vec::new());
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

fn tail(output: &str) -> String {
    let lines = Vec::from_iter(output.lines().filter(|line| !line.starts_with(['|', '+'])));
    lines[lines.len().saturating_sub(6)..].join("\n")
}

/// A port for a server, and a socket that keeps the system from giving it to another meanwhile.
fn reserve_port() -> rustix::io::Result<(OwnedFd, u16)> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    // As this one never listens, a server with the same option can bind beside it.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0))?;
    let port = SocketAddrV4::try_from(net::getsockname(&socket)?)?.port();
    Ok((socket, port))
}

fn is_listening(port: u16) -> Result<bool> {
    const LISTEN: &str = "0A";
    let sockets = fs::read_to_string("/proc/net/tcp").context("cannot read /proc/net/tcp")?;
    let suffix = format!(":{port:04X}");
    Ok(sockets.lines().any(|line| {
        let mut fields = line.split_whitespace();
        fields.nth(1).is_some_and(|local| local.ends_with(&suffix)) && fields.nth(1) == Some(LISTEN)
    }))
}

/// Reads a row of figures. With threads, ucx_perftest prints only its four overall columns.
fn microseconds(row: &str, threads: usize) -> Option<f64> {
    let cells = row.split(',').map(|cell| cell.trim().parse().ok());
    let (latency, rate) = match cells.collect::<Option<Vec<f64>>>()?[..] {
        [_, _, _, latency, _, _, _, rate] | [_, latency, _, rate] => (latency, rate),
        _ => return None,
    };
    // Take the column that has more digits.
    let time = if rate > latency * 1000.0 {
        1e6 / rate
    } else {
        latency / threads as f64
    };
    time.is_normal().then_some(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_is_taken_yet_open_to_a_server() {
        let (_reservation, port) = reserve_port().unwrap();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        let other = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        assert_eq!(
            net::bind(other, &address),
            Err(rustix::io::Errno::ADDRINUSE)
        );
        assert!(!is_listening(port).unwrap());
        let _server = std::net::TcpListener::bind(address).unwrap();
        assert!(is_listening(port).unwrap());
    }

    #[test]
    fn times_come_from_the_more_precise_overall_column() {
        assert_eq!(
            microseconds("1000,9,9,0.013,9,9,9,80000000", 1),
            Some(0.0125)
        );
        assert_eq!(microseconds("  10,9,9,30000.5,9,9,9,33", 1), Some(30000.5));
        assert_eq!(microseconds("  10,30000.5,9,67", 2), Some(15000.25));
        assert_eq!(microseconds("iterations,a,b,c", 1), None);
        assert_eq!(microseconds("0,nan,nan,nan", 1), None);
    }
}
