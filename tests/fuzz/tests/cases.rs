//! Runs each target on seeded noise, and on the inputs in `found/`, which once showed a fault.

use std::fs;

use arbitrary::{Arbitrary, Unstructured};

const ROUNDS: usize = 300;

fn inputs(target: &str) -> Vec<Vec<u8>> {
    let folder = format!("{}/found/{target}", env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(folder).into_iter().flatten();
    let found = files.map(|file| fs::read(file.unwrap().path()).unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let noise = (0..ROUNDS).map(|len| {
        (0..len)
            .map(|_| rng.u8(..) | u8::from(rng.bool()))
            .collect()
    });
    found.chain(noise).collect()
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            for input in inputs(stringify!($name)) {
                let case = ferrux_fuzz::$name::Case::arbitrary_take_rest(Unstructured::new(&input));
                case.unwrap().run();
            }
        }
    )*};
}

targets!(addresses, frames, keys, messages, rings, settings);
