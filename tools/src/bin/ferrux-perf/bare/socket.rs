//! A polled loopback socket, with small messages gathered.

use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::Result;

use super::{End, until};

const GATHERED: usize = 64 << 10;

/// A socket whose calls spin where they would sleep.
struct Polled(TcpStream);

fn poll(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    let mut result = Ok(0);
    until(|| {
        result = call();
        !result
            .as_ref()
            .is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    });
    result
}

impl Read for Polled {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        poll(|| self.0.read(bytes))
    }
}

impl Write for Polled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        poll(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Socket {
    reader: BufReader<Polled>,
    writer: BufWriter<Polled>,
}

pub(super) fn pair() -> Result<[Socket; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let wrap = |stream: TcpStream| {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        anyhow::Ok(Socket {
            reader: BufReader::with_capacity(GATHERED, Polled(stream.try_clone()?)),
            writer: BufWriter::with_capacity(GATHERED, Polled(stream)),
        })
    };
    Ok([wrap(client)?, wrap(listener.accept()?.0)?])
}

impl End for Socket {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        // An empty message needs a byte to show.
        Ok(self
            .writer
            .write_all(if message.is_empty() { &[0] } else { message })?)
    }

    fn recv(&mut self, message: &mut [u8]) -> Result<()> {
        let mut filler = [0];
        Ok(self.reader.read_exact(if message.is_empty() {
            &mut filler
        } else {
            message
        })?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }
}
