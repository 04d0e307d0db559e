//! Sets a case up on one side, runs its threads, and takes it down.

use std::sync::Arc;
use std::thread;

use anyhow::{Context as _, Result, ensure};
use ucp::raw::Context;
use ucs::config::Settings;
use uct::MemoryType;
use uct::registry::{COMPONENTS, is_opt_in};

use crate::bench::{Course, Gate};
use crate::case::{Case, Layer, Role};
use crate::control::{Alarm, Contact, Control};
use crate::meter::{Figures, Observer};
use crate::peer;
use crate::port::{ProtocolPort, TransportPort};
use crate::protocol::ProtocolBench;
use crate::transport::TransportBench;

pub struct Outcome {
    pub figures: Figures,
    pub protocol: &'static str,
    pub transport: &'static str,
}

pub struct Session<'a> {
    pub settings: Settings,
    pub role: Role,
    /// There is none when the process is alone.
    pub control: Option<&'a Control>,
    pub alarm: Arc<Alarm>,
    pub cpus: &'a [usize],
    pub loopback_only: bool,
}

impl Session<'_> {
    pub fn run(&self, case: &Case, observer: Option<&dyn Observer>) -> Result<Outcome> {
        case.check()?;
        self.check_memory(case)?;
        let mut settings = self.settings.clone();
        if let Some(name) = &case.transport {
            let must_be_named = COMPONENTS
                .iter()
                .any(|it| is_opt_in(it) && it.answers_to(name));
            settings.set("TLS", if must_be_named { name } else { "all" });
        }
        if let Some(gpu) = &case.gpu {
            gpu.configure(&mut settings);
        }
        if self.loopback_only {
            settings.set("NET_DEVICES", "lo");
        } else if let Some(device) = case.device.as_ref().filter(|&name| name != "memory") {
            settings.set("NET_DEVICES", device);
        }
        let context = Context::new(settings)?;
        let course = Course {
            case,
            role: self.role,
            alarm: &self.alarm,
            gate: &Gate::default(),
            observer,
            thread: 0,
        };
        match case.test.layer() {
            Layer::Ucp => self.run_protocol(&context, &course),
            Layer::Uct => self.run_transport(&context, &course),
        }
    }

    /// Buffers get their pages when they are first touched, which is too late for an error.
    fn check_memory(&self, case: &Case) -> Result<()> {
        let sides = [case.send, case.recv];
        let on_host = sides
            .iter()
            .filter(|side| side.memory.0 == MemoryType::Host)
            .count();
        let needed = (case.span() * case.slots() * case.threads * on_host) as u64;
        let system = rustix::system::sysinfo();
        let present = system.totalram * u64::from(system.mem_unit);
        ensure!(
            needed < present,
            "the buffers need {} MiB and this host has {} MiB; lower -s",
            needed >> 20,
            present >> 20
        );
        Ok(())
    }

    fn exchange(&self, ours: Vec<Contact>) -> Result<Vec<Contact>> {
        match self.control {
            Some(control) => control.exchange(ours),
            None => Ok(ours),
        }
    }

    /// Neither side may close its workers while the other still uses them.
    fn part(&self) -> Result<()> {
        self.control.map_or(Ok(()), Control::barrier)
    }

    fn pin(&self, thread: usize) -> Result<()> {
        let cpu = self.cpus.iter().cycle().nth(thread);
        peer::pin(cpu.copied().as_slice())
    }

    fn run_protocol(&self, context: &Arc<Context>, course: &Course<'_>) -> Result<Outcome> {
        let (case, role) = (course.case, self.role);
        let ports = (0..case.threads).map(|_| ProtocolPort::new(context, case, &self.alarm));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let contacts = self.exchange(ports.iter().map(ProtocolPort::contact).collect())?;

        let work = |thread: usize, mut port: ProtocolPort| {
            self.pin(thread)?;
            port.connect(&contacts[thread])
                .context("cannot connect to the peer")?;
            let mut bench = ProtocolBench { port, case, role };
            let observer = course.observer.filter(|_| thread == 0);
            let figures = Course {
                observer,
                thread,
                ..*course
            }
            .run(&mut bench)?;
            anyhow::Ok((figures, (bench.port.route()?, bench.port)))
        };
        let (figures, ports): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let threads = Vec::from_iter(ports.into_iter().enumerate().map(|(thread, port)| {
                let stop_others = |error: &_| drop(self.alarm.raise(format!("{error:#}")));
                scope.spawn(move || work(thread, port).inspect_err(stop_others))
            }));
            let joined = threads.into_iter().map(|thread| thread.join());
            joined
                .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Result<_>>()
        })?;
        self.part()?;
        let (protocol, transport) = ports[0].0;
        let figures = Figures::combine(&figures).context("no thread ran")?;
        Ok(Outcome {
            figures,
            protocol,
            transport,
        })
    }

    fn run_transport(&self, context: &Arc<Context>, course: &Course<'_>) -> Result<Outcome> {
        self.pin(0)?;
        let mut port = TransportPort::new(context, course.case, &self.alarm)?;
        port.connect(self.exchange(vec![port.contact()?])?.remove(0))?;
        let mut bench = TransportBench {
            port,
            case: course.case,
            role: self.role,
            control: self.control,
        };
        let figures = course.run(&mut bench)?;
        self.part()?;
        Ok(Outcome {
            figures,
            protocol: "direct",
            transport: bench.port.name,
        })
    }
}
