//! Pairs of workers, test data, child processes, and a watchdog for tests that hang.

mod child;
mod data;
mod fabric;
mod system_calls;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io::Write, process, thread};

use ucp::{
    Access, Completion, Config, Context, Endpoint, MemoryType, Mode, Multi, Region, RemoteKey,
    Request, Single, Status, Worker,
};

pub use child::{Child, alone, parent};
pub use data::{Unaligned, assert_same, pattern, random_size, scaled, sizes};
pub use fabric::{Fabric, guest_address};
pub use system_calls::system_calls;

/// The longest that a test waits for any one thing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Makes `name::shm` and so on from each `fn name(route: Route)`, for the listed routes.
macro_rules! on_routes {
    ($routes:tt $($name:ident),+ $(,)?) => {$(on_routes!(@one $routes $name);)+};
    (@one [$($(#[$attribute:meta])* $test:ident = $route:ident $(($fabric:ident))?),+] $name:ident) => {
        mod $name {$(
            #[test]
            $(#[$attribute])*
            fn $test() {
                let name = concat!(module_path!(), "::", stringify!($test));
                let route = $crate::harness::Route::$route$(($crate::harness::Fabric::$fabric))?;
                $crate::harness::run(name, || super::$name(route));
            }
        )+}
    };
}

/// For the listed routes, and those over RDMA.
macro_rules! with_fabrics {
    ([$($routes:tt)*] $($name:ident),+ $(,)?) => {
        on_routes!([
            $($routes)*,
            #[ignore = "needs the headers of libibverbs-dev"] stand_in_rc = Rc(StandIn),
            #[ignore = "needs the headers of libibverbs-dev"] stand_in_ud = Ud(StandIn),
            #[ignore = "needs the headers of libibverbs-dev"] stand_in_rails = Rails(StandIn),
            #[ignore = "needs the headers of libibverbs-dev"] stand_in_mlx5_rc = RcMlx5,
            #[ignore = "needs the headers of libibverbs-dev"] stand_in_mlx5_dc = DcMlx5,
            #[ignore = "needs the headers of libibverbs-dev"] stand_in_mlx5_ud = UdMlx5,
            #[ignore = "needs the RDMA guest"] guest_rc = Rc(Guest),
            #[ignore = "needs the RDMA guest"] guest_ud = Ud(Guest)
        ] $($name),+);
    };
}

/// For every route.
macro_rules! on_every_route {
    ($($name:ident),+ $(,)?) => {
        with_fabrics!([to_self = ToSelf, cma = Cma, shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6] $($name),+);
    };
}

/// For every route that leads to another worker.
macro_rules! between_workers {
    ($($name:ident),+ $(,)?) => {
        with_fabrics!([cma = Cma, shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6] $($name),+);
    };
}

/// Makes a test from each `fn name()`, under the watchdog.
macro_rules! once {
    ($($name:ident),+ $(,)?) => {
        mod once {$(
            #[test]
            fn $name() {
                $crate::harness::run(concat!(module_path!(), "::", stringify!($name)), super::$name);
            }
        )+}
    };
}

/// Runs a test, and ends the process if it hangs, since a blocked thread cannot be stopped.
pub fn run(path: &'static str, test: impl FnOnce()) {
    let (_, name) = path.split_once("::").expect("a path starts with the crate");
    child::TEST.set(name);
    fabric::start_test(child::is_child());
    let (_running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(5 * PATIENCE) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured, and lost with the process.
            let _ = writeln!(std::io::stderr(), "{name} hangs");
            process::exit(2);
        }
    });
    test();
}

/// How two workers reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// They are one worker.
    ToSelf,
    /// Shared memory, with cross-memory attach.
    Cma,
    /// Shared memory alone.
    Shm,
    Tcp4,
    /// This one also stripes large messages over two sockets.
    Tcp6,
    /// Reliable connections, with zero-copy transfers.
    Rc(Fabric),
    /// Datagrams alone.
    Ud(Fabric),
    /// Reliable connections on two cards.
    Rails(Fabric),
    /// As `Rc(Guest)`, with listeners on rdma_cm.
    RdmaCm,
    /// The direct transports, on the stand-in.
    RcMlx5,
    DcMlx5,
    UdMlx5,
}

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// A context that ignores the environment and stays on this host.
pub fn context(settings: Settings) -> Context {
    let settings = [("NET_DEVICES", "lo")].iter().chain(settings);
    let config = settings.fold(Config::default(), |config, (key, value)| {
        config.set(key, value).unwrap()
    });
    Context::with_config(config).unwrap()
}

impl Route {
    /// Those that need no device.
    pub const ALL: [Self; 5] = [Self::ToSelf, Self::Cma, Self::Shm, Self::Tcp4, Self::Tcp6];

    /// The value of `UCX_TLS` that allows only this route.
    pub fn transports(self) -> &'static str {
        match self {
            Self::ToSelf => "self",
            Self::Cma => "posix,cma",
            Self::Shm => "posix",
            Self::Tcp4 | Self::Tcp6 => "tcp",
            Self::Rc(_) | Self::Rails(_) | Self::RdmaCm => "rc_verbs",
            Self::Ud(_) => "ud_verbs",
            Self::RcMlx5 => "rc_mlx5",
            Self::DcMlx5 => "dc_mlx5",
            Self::UdMlx5 => "ud_mlx5",
        }
    }

    /// The name of the transport that carries its messages.
    pub fn lane(self) -> &'static str {
        match self {
            Self::Cma | Self::Shm => "shm",
            _ => self.transports(),
        }
    }

    pub fn is_rdma(self) -> bool {
        !Self::ALL.contains(&self)
    }

    /// How an endpoint ends whose peer was killed.
    pub fn death(self) -> Status {
        match self.is_rdma() {
            true => Status::PeerTimeout,
            false => Status::ConnectionReset,
        }
    }

    /// Whether peers' cards reach memory without its owner's help.
    pub fn has_cards(self) -> bool {
        self.is_rdma() && !matches!(self, Self::Ud(_) | Self::UdMlx5)
    }

    /// A number that differs between routes.
    pub fn seed(self) -> u64 {
        format!("{self:?}").bytes().map(u64::from).sum()
    }

    /// Where the last context that this thread has made should listen.
    pub fn socket(self) -> SocketAddr {
        let host = match self {
            Self::Tcp6 => Ipv6Addr::LOCALHOST.into(),
            Self::RdmaCm => fabric::last_address(),
            _ => Ipv4Addr::LOCALHOST.into(),
        };
        SocketAddr::new(host, 0)
    }

    /// A context for this route. `settings` win over the route's own.
    pub fn context(self, settings: Settings) -> Context {
        let family = if self == Self::Tcp6 { "inet6" } else { "inet" };
        // On some processors the ring is so fast that cross-memory attach would never be chosen.
        let scheme = if self == Self::Cma {
            "put_zcopy"
        } else {
            "auto"
        };
        let own = [
            ("TLS", self.transports()),
            ("TCP_AF_PRIO", family),
            ("RNDV_SCHEME", scheme),
        ];
        context(&[&own, &fabric::settings(self)[..], settings].concat())
    }

    pub fn worker(self) -> Worker {
        Worker::new(&self.context(&[])).unwrap()
    }
}

/// Calls `step` until it returns true.
#[track_caller]
pub fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting");
        thread::yield_now();
    }
}

/// What an operation ended with.
pub fn status<B>(completion: Completion<B>) -> Result<(), Status> {
    completion.map(drop).map_err(|failed| failed.status)
}

/// Workers `a` and `b`, each in its own context, with an endpoint each way.
pub struct Pair<M: Mode = Single> {
    pub ab: Endpoint<M>,
    pub ba: Endpoint<M>,
    // Before `a`: a TCP sender lingers until a live receiver has read everything.
    pub b: Arc<Worker<M>>,
    pub a: Arc<Worker<M>>,
}

impl Pair {
    pub fn new(route: Route) -> Self {
        Self::with(route, &[])
    }

    pub fn with(route: Route, settings: Settings) -> Self {
        Self::open(route, settings, Worker::new)
    }
}

impl Pair<Multi> {
    pub fn multi(route: Route, settings: Settings) -> Self {
        Self::open(route, settings, Worker::multi)
    }

    /// Runs each side on its own thread. One that is done makes progress until the other is.
    pub fn duet(&self, a: impl FnOnce() + Send, b: impl FnOnce() + Send) {
        let (a_running, b_running) = (Arc::new(()), Arc::new(()));
        let (a_other, b_other) = (Arc::downgrade(&b_running), Arc::downgrade(&a_running));
        let serve = |worker: &Worker<Multi>, other: std::sync::Weak<()>| {
            while other.strong_count() > 0 {
                worker.wait(Some(Duration::from_millis(2)));
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                let running = b_running;
                b();
                drop(running);
                serve(&self.b, b_other);
            });
            let running = a_running;
            a();
            drop(running);
            serve(&self.a, a_other);
        });
    }
}

impl<M: Mode> Pair<M> {
    fn open(route: Route, settings: Settings, new: fn(&Context) -> ucp::Result<Worker<M>>) -> Self {
        let worker = || Arc::new(new(&route.context(settings)).unwrap());
        let a = worker();
        let b = if route == Route::ToSelf {
            a.clone()
        } else {
            worker()
        };
        let ab = a.connect(&b.address()).unwrap();
        // A worker's endpoint to itself is its own other end.
        let ba = if route == Route::ToSelf {
            ab.clone()
        } else {
            b.connect(&a.address()).unwrap()
        };
        let pair = Self { ab, ba, b, a };
        // Setting the link up takes progress at both ends.
        pair.exchange(0);
        pair
    }

    pub fn progress(&self) -> usize {
        self.a.progress() + self.b.progress()
    }

    /// Makes progress on both workers until `done`.
    #[track_caller]
    pub fn until(&self, mut done: impl FnMut() -> bool) {
        until(|| (0..32).any(|_| done() || (self.progress(), false).1));
    }

    /// Makes progress until neither worker has had any work for a while.
    pub fn settle(&self) {
        let mut quiet_since = Instant::now();
        until(|| {
            if (0..64).map(|_| self.progress()).sum::<usize>() > 0 {
                quiet_since = Instant::now();
            }
            quiet_since.elapsed() > Duration::from_millis(3)
        });
    }

    #[track_caller]
    pub fn finish<B: Send>(&self, request: Request<B, M>) -> Completion<B> {
        self.until(|| request.is_done());
        request.wait()
    }

    /// Sends `len` bytes from `a` to `b`, and checks them.
    #[track_caller]
    pub fn exchange(&self, len: usize) {
        const TAG: u64 = 0xec40;
        let send = self.ab.send(TAG, pattern(len as u64, len)).start();
        let got = self.finish(self.b.recv(TAG, vec![0; len]).start()).unwrap();
        assert_same(got.bytes(), &self.finish(send).unwrap().buffer);
    }

    /// Host memory that `b` allocated, and `a`'s key to it.
    pub fn region(&self, len: usize, access: Access) -> (Region, RemoteKey) {
        let context = self.b.context();
        let region = context.allocate(len, MemoryType::Host, access).unwrap();
        let key = self.ab.unpack_key(&region.key()).unwrap();
        (region, key)
    }

    /// Zeros that `b` mapped or allocated, and `a`'s key to them.
    pub fn target(&self, mapped: bool, len: usize, access: Access) -> (Target, RemoteKey) {
        let target = Target::new(self.b.context(), mapped, len, access);
        let key = self.ab.unpack_key(&target.region.key()).unwrap();
        (target, key)
    }
}

/// A region of either origin.
pub struct Target {
    pub region: Region,
    /// The memory behind a mapped region, with a margin at both ends.
    pub backing: Vec<u64>,
}

impl Target {
    const MARGIN: usize = 512;

    #[allow(unsafe_code)]
    pub fn new(context: &Context, mapped: bool, len: usize, access: Access) -> Self {
        let words = len.div_ceil(8) + 2 * Self::MARGIN;
        let mut backing = vec![0; if mapped { words } else { 0 }];
        let region = if mapped {
            // SAFETY: the region is dropped first, and tests read the vector only at rest.
            unsafe { context.map(backing.as_mut_ptr().add(Self::MARGIN).cast(), len, access) }
        } else {
            context.allocate(len, MemoryType::Host, access)
        };
        let region = region.unwrap();
        Self { region, backing }
    }

    pub fn is_untouched(&self) -> bool {
        let bytes = contents(&self.region);
        bytes == vec![0; bytes.len()] && self.backing == vec![0; self.backing.len()]
    }
}

/// A copy of a region of any memory type.
pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}
