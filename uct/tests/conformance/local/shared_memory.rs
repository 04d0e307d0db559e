//! Memory that is mapped by its handle.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use ucs::Status;
use uct::SharedMemory;

use conformance::harness::Child;

fn refusal(handle: &[u8]) -> Status {
    SharedMemory::open(handle).unwrap_err().status()
}

#[test]
fn another_process_sees_the_same_words() {
    let mut child = Child::spawn(|parent| {
        let memory = SharedMemory::open(&parent.receive()).unwrap();
        assert_eq!(memory.words()[0].load(Relaxed), 7);
        memory.words()[1249].store(8, Relaxed);
    });
    let memory = SharedMemory::create(10_001).unwrap();
    assert_eq!((memory.len(), memory.words().len()), (10_001, 1250));
    assert!(memory.words().iter().all(|word| word.load(Relaxed) == 0));
    memory.words()[0].store(7, Relaxed);
    child.channel.send(&memory.handle());
    child.join();
    assert_eq!(memory.words()[1249].load(Relaxed), 8);
}

#[test]
fn a_mapping_outlives_its_creator_and_a_handle_does_not() {
    let memory = SharedMemory::create(64).unwrap();
    let (handle, view) = (
        memory.handle(),
        SharedMemory::open(&memory.handle()).unwrap(),
    );
    memory.words()[7].store(9, Relaxed);
    drop(memory);
    let _successor = SharedMemory::create(64).unwrap();
    assert_eq!(refusal(&handle), Status::InvalidKey);
    assert_eq!(view.words()[7].load(Relaxed), 9);
}

#[test]
fn an_altered_handle_maps_nothing() {
    let memory = SharedMemory::create(4096).unwrap();
    let handle = memory.handle();
    assert_eq!(refusal(&handle[1..]), Status::InvalidAddress);
    // The length and the nonce follow the process and the descriptor.
    for at in 8..handle.len() {
        let mut altered = handle;
        altered[at] ^= 1;
        assert_eq!(refusal(&altered), Status::InvalidKey, "byte {at}");
    }
    let other = File::open("/dev/null").unwrap();
    let mut altered = handle;
    altered[4..8].copy_from_slice(&other.as_raw_fd().to_ne_bytes());
    assert_eq!(refusal(&altered), Status::InvalidKey);
}

#[test]
fn lengths_at_both_extremes() {
    let empty = SharedMemory::create(0).unwrap();
    assert!(SharedMemory::open(&empty.handle()).unwrap().is_empty());
    for len in [1 << 62, usize::MAX] {
        let error = SharedMemory::create(len).unwrap_err();
        assert_eq!(error.status(), Status::NoMemory, "{error}");
    }
}
