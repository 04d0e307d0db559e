//! `ferrux-run`: runs a program that was built for UCX on Ferrux. See `docs/moving-from-ucx.md`.

mod library;

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use clap::Parser;
use ferrux_tools::say;

/// What makes the MPIs use the library. A variable that the user has set keeps its value.
const MPI_DEFAULTS: &[(&str, &str)] = &[
    // Open MPI prefers UCX only on the devices in its lists, and Debian's excludes it.
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    // Open MPI 4 has shared-memory windows only in `sm`.
    ("OMPI_MCA_osc", "ucx,sm"),
    // Open MPI 4 and 5 pass only these, and their own, to other hosts. The documented
    // `mca_base_env_list` would make `mpirun -x` an error.
    (
        "OMPI_MCA_mca_base_env_list_internal",
        "LD_PRELOAD;FERRUX_ANNOUNCE",
    ),
    (
        "PMIX_MCA_pmdl_ompi_include_envars",
        "OMPI_*,LD_PRELOAD,FERRUX_ANNOUNCE",
    ),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    // Otherwise MPICH's ranks on one host bypass the library.
    ("MPIR_CVAR_NOLOCAL", "1"),
];

// The exit statuses of `env`.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs a program that was built for UCX on Ferrux, and with it every process that it starts.
#[derive(Debug, Parser)]
#[command(name = "ferrux-run", version, arg_required_else_help = true)]
#[command(after_help = "Examples:
  ferrux-run mpirun -n 4 ./app
  ferrux-run --announce python serve.py")]
struct Cli {
    /// Have each process say so on standard error when Ferrux answers its UCX calls
    #[arg(short, long)]
    announce: bool,
    /// Print the variables that would be set, and run nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// The program and its arguments
    #[arg(required_unless_present = "dry_run", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Puts the library first, so that it wins over a UCX that is preloaded too.
fn preload_list(library: &Path) -> OsString {
    let earlier = env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut list = library.as_os_str().to_owned();
    for other in env::split_paths(&earlier) {
        if other != library && !other.as_os_str().is_empty() {
            list.push(":");
            list.push(other);
        }
    }
    list
}

fn variables(library: &Path, announce: bool) -> Vec<(&'static str, OsString)> {
    let value = |name, default: &str| env::var_os(name).unwrap_or_else(|| default.into());
    let announce = if announce {
        "y".into()
    } else {
        // Open MPI warns when it is told to pass on a variable that is not set.
        value("FERRUX_ANNOUNCE", "n")
    };
    let own = [
        ("LD_PRELOAD", preload_list(library)),
        ("FERRUX_ANNOUNCE", announce),
    ];
    let mpi = (MPI_DEFAULTS.iter()).map(|&(name, default)| (name, value(name, default)));
    own.into_iter().chain(mpi).collect()
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let variables = match library::find() {
        Ok(library) => variables(&library, cli.announce),
        Err(error) => {
            eprintln!("ferrux-run: {error:#}");
            return OWN_FAILURE.into();
        }
    };
    let Some((program, arguments)) = cli.command.split_first().filter(|_| !cli.dry_run) else {
        let print = |(name, value): &(_, OsString)| say!("{name}={}", value.display());
        return ferrux_tools::exit("ferrux-run", variables.iter().try_for_each(print));
    };
    let error = Command::new(program).args(arguments).envs(variables).exec();
    eprintln!("ferrux-run: cannot run {}: {error}", program.display());
    match error.kind() {
        ErrorKind::NotFound => NOT_FOUND.into(),
        _ => CANNOT_RUN.into(),
    }
}
