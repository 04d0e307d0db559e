//! Copies of this program that take orders on their input and report on their output.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use ucp::Worker;

use crate::peer::Tally;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Start traffic with the process that has this id and address.
    Meet(u32, Vec<u8>),
    /// Leave peers' memory alone from now on.
    Calm,
    /// Drop every peer, and check that nothing is left.
    Audit,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Ready(Vec<u8>),
    /// Every request that involved a peer has ended.
    Lost {
        peer: u32,
        cause: String,
        met: Duration,
        at: Duration,
        /// Whether one of its messages was lost while the endpoint still worked.
        is_late: bool,
    },
    Checked(Tally),
    /// An order is carried out, with this much memory in use, in MiB.
    Done(f64),
}

/// A process's id and report, or nothing once it has ended.
pub type News = (u32, Option<Report>);

/// Dropping it kills the process.
pub struct Process {
    child: Child,
    orders: Sender<Order>,
}

impl Process {
    /// `launcher` is what `env` gets ahead of this program: variables, and perhaps a command.
    pub fn spawn(id: u32, launcher: &[String], arguments: &str, news: Sender<News>) -> Self {
        let mut child = Command::new("env")
            .args(launcher)
            .arg(env::current_exe().unwrap())
            .args(arguments.split(' '))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let (orders, queue) = mpsc::channel::<Order>();
        // A stopped process must not hold up its orders' sender.
        thread::spawn(move || queue.iter().try_for_each(|it| input.write_all(&line(&it))));
        thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            let reports = lines.map_while(|line| serde_json::from_str(&line).ok());
            let mut all = reports.map(Some).chain([None]);
            all.try_for_each(|report| news.send((id, report)).ok())
        });
        Self { child, orders }
    }

    /// An order for a process that has ended is lost.
    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn line(value: &impl Serialize) -> Vec<u8> {
    (serde_json::to_string(value).unwrap() + "\n").into()
}

pub fn report(report: Report) {
    if io::stdout().write_all(&line(&report)).is_err() {
        std::process::exit(1);
    }
}

/// Reports a worker's address, and wakes it for each order. The process ends with its input.
pub fn enlist(worker: &Worker) -> Receiver<Order> {
    let ((sender, orders), signal) = (mpsc::channel(), worker.signal());
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            sender.send(serde_json::from_str(&line).unwrap()).unwrap();
            signal.send();
        }
        std::process::exit(1);
    });
    report(Report::Ready(worker.address().as_bytes().into()));
    orders
}
