//! `ferrux-perf`: measures Ferrux, alone or beside UCX. See `docs/tools.md`.

mod args;
mod bare;
mod batch;
mod bench;
mod calibrate;
mod case;
mod compare;
mod control;
mod gpu;
mod matching;
mod meter;
mod peer;
mod port;
mod protocol;
mod report;
mod session;
mod startup;
mod transport;
mod values;
mod wait;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use ferrux_tools::say;
use ucs::config::{Settings, Size};

use crate::args::{Cli, Command};
use crate::batch::Plan;
use crate::case::Role;
use crate::control::{Alarm, Control, Frame};
use crate::report::Report;
use crate::session::Session;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let peer = &cli.peer;
    let result = match &cli.command {
        Some(Command::Calibrate(options)) => calibrate::run(options),
        Some(Command::Compare(options)) => compare::run(options),
        Some(Command::Matching(options)) => matching::run(options),
        Some(Command::Placed(options)) => compare::placement::run(options),
        Some(Command::Startup(options)) => startup::run(options),
        None if peer.server.is_some() || peer.local || peer.loopback => client(&cli),
        None => server(&cli),
    };
    if peer.local_peer && result.is_err() {
        // The client prints the reason.
        return ExitCode::FAILURE;
    }
    ferrux_tools::exit("ferrux-perf", result)
}

/// Bad settings are refused before any peer is waited for.
fn settings() -> Result<Settings> {
    let settings = Settings::load(None, None)?;
    settings.check(&ucp::raw::tables())?;
    Ok(settings)
}

fn client(cli: &Cli) -> Result<()> {
    let (plan, settings, args) = (batch::plan(cli)?, settings()?, &cli.peer);
    let all = args.cpus.as_deref().unwrap_or_default();
    let (cpus, theirs) = if args.local {
        peer::split_cpus(all)
    } else {
        (all, all)
    };
    peer::pin(theirs)?;
    peer::pin(cpus)?;
    let (control, _child) = match &args.server {
        Some(server) => (Some(peer::connect(server, args)?), None),
        None if args.local => Some(peer::start_local(theirs, args)?).unzip(),
        None => (None, None),
    };
    let control = control.as_ref();
    let session = Session {
        settings,
        role: if args.loopback {
            Role::Alone
        } else {
            Role::Client
        },
        control,
        alarm: control.map_or_else(|| Alarm::new(args.timeout), |it| it.alarm.clone()),
        cpus,
        loopback_only: args.local,
    };
    let result = drive(cli, &plan, &session);
    match control {
        Some(control) => result
            .map(|()| control.send(&Frame::Goodbye))
            .map_err(|error| control.fail(error)),
        None => result,
    }
}

fn drive(cli: &Cli, plan: &Plan, session: &Session<'_>) -> Result<()> {
    let mut report = Report::start(cli, plan)?;
    for (names, case) in &plan.cases {
        if let Some(control) = session.control {
            control.send(&Frame::Run(Box::new(case.clone())));
        }
        let outcome = session.run(case, Some(&report.running(names, case)?))?;
        report.add(names, case, &outcome)?;
    }
    report.finish()
}

fn server(cli: &Cli) -> Result<()> {
    let (settings, args) = (settings()?, &cli.peer);
    let (cpus, gpu) = (args.cpus.as_deref().unwrap_or_default(), cli.test.gpu()?);
    peer::pin(cpus)?;
    let control = peer::accept(args)?;
    let session = Session {
        settings,
        role: Role::Server,
        control: Some(&control),
        alarm: control.alarm.clone(),
        cpus,
        loopback_only: args.local_peer,
    };
    serve(&control, &session, gpu).map_err(|error| control.fail(error))
}

/// The server's own GPU flags take the place of the client's, since its devices differ.
fn serve(control: &Control, session: &Session<'_>, gpu: Option<gpu::Gpu>) -> Result<()> {
    loop {
        match control.recv()? {
            Frame::Run(mut case) => {
                if let Some(gpu) = &gpu {
                    case.use_gpu(gpu.clone());
                }
                say!(
                    "Running {} with size {}",
                    case.test.name(),
                    Size(case.size())
                )?;
                session.run(&case, None)?;
            }
            Frame::Goodbye => return Ok(()),
            _ => bail!("the client broke the protocol"),
        }
    }
}
