//! What the machine can do with no library: two pinned threads, and messages of a known size.

mod attach;
mod ring;
mod socket;

use std::hint::spin_loop;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::peer;

/// One end of a way to move messages. Both ends make the matching calls.
trait End: Send + Sized {
    fn send(&mut self, message: &[u8]) -> Result<()>;
    fn recv(&mut self, message: &mut [u8]) -> Result<()>;
    /// Sends what `send` has kept back.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
    /// Reports a failure that the peer could not have been told of before.
    fn finish(self) -> Result<()> {
        Ok(())
    }
}

/// What to time.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub size: usize,
    pub ping_pong: bool,
    pub iterations: u64,
    /// The client's, then the server's.
    pub cpus: &'a [usize],
}

impl Work<'_> {
    /// The microseconds for each message within a host, by the best way.
    pub fn over_memory(self) -> Result<f64> {
        let mut best = self.time(ring::pair(self.size))?;
        if self.ping_pong && self.size <= ring::LINE_PAYLOAD {
            best = best.min(self.time(ring::one_line())?);
        }
        if self.size >= attach::LEAST {
            best = best.min(self.time(attach::pair())?);
        }
        Ok(best)
    }

    /// The same through a loopback socket.
    pub fn over_tcp(self) -> Result<f64> {
        self.time(socket::pair()?)
    }

    fn time(self, [client, server]: [impl End; 2]) -> Result<f64> {
        let (near, far) = peer::split_cpus(self.cpus);
        thread::scope(|scope| {
            let server = scope.spawn(move || self.play(server, false, far));
            let client = scope.spawn(move || self.play(client, true, near));
            let [client, server] = [client, server].map(|it| it.join().expect("no loop panics"));
            server.and(client)
        })
    }

    fn play(self, mut end: impl End, leads: bool, cpus: &[usize]) -> Result<f64> {
        // A side that left now would leave the other waiting.
        let pinned = peer::pin(cpus);
        let pattern = |side: bool| (0..self.size).map(move |at| at as u8 ^ (1 + u8::from(side)));
        let (outgoing, mut incoming) = (Vec::from_iter(pattern(leads)), vec![0; self.size]);
        let mut seconds = 0.0;
        for iterations in [self.iterations / 8 + 1, self.iterations] {
            let start = Instant::now();
            for left in (0..iterations).rev() {
                // The server answers the last message of a stream, which stops the clock.
                let answered = self.ping_pong || left == 0;
                if !leads {
                    end.recv(&mut incoming)?;
                }
                if leads || answered {
                    end.send(&outgoing)?;
                }
                if answered {
                    end.flush()?;
                }
                if leads && answered {
                    end.recv(&mut incoming)?;
                }
            }
            seconds = start.elapsed().as_secs_f64();
        }
        end.finish()?;
        ensure!(
            pattern(!leads).eq(incoming),
            "a bare loop delivered wrong data"
        );
        let messages = match self.ping_pong {
            true => 2 * self.iterations,
            false => self.iterations + 1,
        };
        pinned.map(|()| seconds * 1e6 / messages as f64)
    }
}

/// How long a cache line takes from the client's CPU to the server's.
pub fn crossing(cpus: &[usize]) -> Result<Duration> {
    let work = Work {
        size: 0,
        ping_pong: true,
        iterations: 1000,
        cpus,
    };
    // An interrupt can only lengthen a try.
    let least = (0..3).try_fold(f64::MAX, |least, _| {
        work.time(ring::one_line()).map(|time| time.min(least))
    });
    Ok(Duration::from_secs_f64(least? / 1e6))
}

/// Spins, but lets a peer on the same CPU run.
#[inline(always)]
fn until(mut done: impl FnMut() -> bool) {
    let mut turns = 0_u16;
    while !done() {
        turns = turns.wrapping_add(1);
        match turns % 4096 {
            0 => thread::yield_now(),
            _ => spin_loop(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_delivers_every_kind_of_size() {
        for size in [0, 1, 56, 57, 8192, 8193, 300_001] {
            for ping_pong in [false, true] {
                let work = Work {
                    size,
                    ping_pong,
                    iterations: 70,
                    cpus: &[],
                };
                assert!(work.over_memory().unwrap() > 0.0);
                assert!(work.over_tcp().unwrap() > 0.0);
            }
        }
    }
}
