//! Programs that must not compile.
//!
//! A request may be forgotten, so it cannot borrow its buffer, whether started or awaited:
//! ```compile_fail,E0597
//! fn misuse(worker: &ucp::Worker) {
//!     let mut buffer = [0; 8];
//!     std::mem::forget(worker.recv(1, &mut buffer).start());
//! }
//! ```
//! ```compile_fail,E0597
//! async fn misuse(endpoint: &ucp::Endpoint) {
//!     let message = vec![0_u8; 8];
//!     let _ = endpoint.send(1, &message).await;
//! }
//! ```
//! Nor can the parts of a list:
//! ```compile_fail,E0597
//! fn misuse(endpoint: &ucp::Endpoint) {
//!     let part = [0_u8; 8];
//!     endpoint.send(1, [&part, &part]).start().detach();
//! }
//! ```
//! A buffer is out of reach while a request has it:
//! ```compile_fail,E0382
//! fn misuse(worker: &ucp::Worker, buffer: Vec<u8>) -> u8 {
//!     let _request = worker.recv(1, buffer).start();
//!     buffer[0]
//! }
//! ```
//! An array's bytes would move with the request:
//! ```compile_fail,E0277
//! fn misuse(worker: &ucp::Worker) {
//!     worker.recv(1, [0_u8; 8]).start().detach();
//! }
//! ```
//! Shared bytes cannot be received into:
//! ```compile_fail,E0277
//! fn misuse(worker: &ucp::Worker, shared: std::sync::Arc<[u8]>) {
//!     let _ = worker.recv(1, shared).blocking();
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(endpoint: &ucp::Endpoint, key: &ucp::RemoteKey) {
//!     let _ = endpoint.get(b"constant", key, 0).blocking();
//! }
//! ```
//! No other type can claim to be a buffer:
//! ```compile_fail,E0277
//! struct Inline([u8; 8]);
//! impl ucp::Buffer for Inline {}
//! ```
//! A single-thread worker stays on its thread, and so does all that it made:
//! ```compile_fail,E0277
//! fn misuse(worker: ucp::Worker) {
//!     std::thread::spawn(move || worker.progress());
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(endpoint: &ucp::Endpoint) {
//!     std::thread::scope(|scope| drop(scope.spawn(|| endpoint.abort())));
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(request: ucp::Request<Vec<u8>>) {
//!     std::thread::spawn(move || drop(request));
//! }
//! ```
//! ```compile_fail,E0277
//! fn misuse(message: ucp::ActiveMessage) {
//!     std::thread::spawn(move || drop(message));
//! }
//! ```
//! A turn belongs to the thread that took it:
//! ```compile_fail,E0277
//! fn misuse(turn: ucp::Turn<'static>) {
//!     std::thread::spawn(move || drop(turn));
//! }
//! ```
//! A multi-thread worker's handler may run anywhere:
//! ```compile_fail,E0277
//! fn misuse(worker: &ucp::Worker<ucp::Multi>, count: std::rc::Rc<u8>) {
//!     worker.on_active(1, move |_, _| drop(count.clone()));
//! }
//! ```
//! A payload does not outlive its message:
//! ```compile_fail,E0505
//! fn misuse(message: ucp::ActiveMessage) -> usize {
//!     let header = message.header();
//!     drop(message);
//!     header.len()
//! }
//! ```
//! A message is received once:
//! ```compile_fail,E0382
//! fn misuse(message: ucp::Claimed) {
//!     let _ = message.recv(vec![0; 8]).blocking();
//!     let _ = message.recv(vec![0; 8]).blocking();
//! }
//! ```
//! Memory that a peer may write is no slice, and mapping the user's takes `unsafe`:
//! ```compile_fail,E0308
//! fn misuse(region: &ucp::Region) -> &[u8] {
//!     region
//! }
//! ```
//! ```compile_fail,E0133
//! fn misuse(context: &ucp::Context, bytes: &mut [u8]) {
//!     let _ = context.map(bytes.as_mut_ptr(), bytes.len(), ucp::Access::ReadWrite);
//! }
//! ```
//! An operation that is never started is reported:
//! ```compile_fail
//! #![deny(unused_must_use)]
//! fn misuse(endpoint: &ucp::Endpoint) {
//!     endpoint.send(1, "lost");
//! }
//! ```
