//! Worker addresses, and each transport's part of them.

use std::cell::RefCell;

use arbitrary::Arbitrary;
use ucp::{Address, Worker};

use crate::damage::Damage;
use crate::mock::{Mock, domains};
use crate::subject::context;

/// Transports only judge a damaged address, and the worker that is given one has no way out.
#[derive(Arbitrary, Debug)]
pub struct Case {
    /// Which transport's part to damage, or else a whole address.
    part: Option<u8>,
    damage: Damage,
}

struct Judges {
    transports: Mock,
    /// It has nothing but the transport to itself.
    recluse: Worker,
    model: Address,
}

impl Judges {
    fn new() -> Self {
        let open = |names: &'static [&str], settings: String| {
            names.iter().flat_map(move |it| domains(it, &settings))
        };
        let mut all: Vec<_> = open(&["self", "shm", "cma", "tcp"], String::new()).collect();
        if cfg!(fuzzing) {
            let library = mlx5_tests::library();
            let cards = format!("NET_DEVICES=mlx5_0:1,mlx5_1:1 IB_VERBS_LIBRARY={library}");
            all.extend(open(&["rc_verbs", "ud_verbs"], cards));
        }
        Self {
            transports: Mock::new(&all),
            recluse: Worker::new(&context("TLS=self")).unwrap(),
            model: Worker::new(&context("TLS=sm,tcp")).unwrap().address(),
        }
    }
}

impl Case {
    /// Panics on any fault.
    pub fn run(self) {
        // Never dropped: its threads and libraries may be gone by then.
        thread_local!(static JUDGES: &'static RefCell<Judges> = Box::leak(Box::new(Judges::new().into())));
        let judges = JUDGES.with(|it| it.borrow());
        let Some(part) = self.part else {
            let bytes = self.damage.to_packed(judges.model.as_bytes());
            if let Ok(address) = Address::from_bytes(&bytes) {
                judges.recluse.connect(&address).unwrap_err();
            }
            return;
        };
        let Mock { worker, ifaces, .. } = &judges.transports;
        let iface = &worker[ifaces[usize::from(part) % ifaces.len()]];
        if let Ok(cost) = iface.reach(&self.damage.to(&iface.address())) {
            let time = cost.overhead + cost.latency + 1.0 / cost.bandwidth;
            assert!(time.is_finite() && time > 0.0, "{cost:?}");
        }
    }
}
