//! The envelope of worker addresses and remote keys: a kind, a version, a length, some fixed
//! fields, and one entry a transport.

use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The version of addresses, keys and the wire. Peers must agree on it.
const VERSION: u8 = 1;
const MAGIC: [u8; 2] = *b"Fx";

/// A worker address or packed key states its own length in this many leading bytes.
pub const LENGTH_PREFIX: usize = 8;

/// What is packed.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Address,
    Key,
}

impl Kind {
    fn malformed(self) -> Error {
        let what = match self {
            Self::Address => "worker address",
            Self::Key => "remote key",
        };
        let remedy = "pass the peer's bytes whole and unchanged, and run Ferrux on both ends";
        Error::new(
            Status::InvalidAddress,
            format!("this is not a Ferrux {what}; {remedy}"),
        )
    }
}

/// The length of the address or key that starts with `prefix`, in any version.
pub fn packed_len(prefix: &[u8; LENGTH_PREFIX]) -> Result<usize> {
    let [m0, m1, kind, _version, l0, l1, 0, 0] = *prefix else {
        return Err(Kind::Address.malformed());
    };
    let len = usize::from(u16::from_le_bytes([l0, l1]));
    if [m0, m1] != MAGIC || kind > Kind::Key as u8 || len < LENGTH_PREFIX {
        return Err(Kind::Address.malformed());
    }
    Ok(len)
}

/// Transport names, each with its own bytes.
pub(super) type Entries<'a> = Vec<(&'a str, &'a [u8])>;

/// Packs fixed fields and entries of at most 255 bytes each.
pub(super) fn pack<T: IntoBytes + Immutable>(kind: Kind, fields: &T, entries: &Entries) -> Vec<u8> {
    let mut bytes = vec![MAGIC[0], MAGIC[1], kind as u8, VERSION, 0, 0, 0, 0];
    bytes.extend_from_slice(fields.as_bytes());
    for part in entries
        .iter()
        .flat_map(|(name, value)| [name.as_bytes(), value])
    {
        bytes.push(u8::try_from(part.len()).expect("transports keep to 255 bytes"));
        bytes.extend_from_slice(part);
    }
    let len = bytes.len() as u16;
    bytes[4..6].copy_from_slice(&len.to_le_bytes());
    bytes
}

/// The reverse of [`pack`]. Bytes after the stated length are ignored.
pub(super) fn unpack<T: FromBytes>(kind: Kind, bytes: &[u8]) -> Result<(T, Entries<'_>)> {
    let prefix = bytes.first_chunk().ok_or_else(|| kind.malformed())?;
    let len = packed_len(prefix).map_err(|_| kind.malformed())?;
    let version = prefix[3];
    if version != VERSION {
        // Every version starts an address with the worker's identity.
        let peer = match (kind, u64::read_from_prefix(&bytes[LENGTH_PREFIX..])) {
            (Kind::Address, Ok((worker, _))) => format!("worker {worker:016x}"),
            _ => "the peer".into(),
        };
        let text = format!(
            "{peer} speaks wire version {version} and this process version {VERSION}; \
             run the same Ferrux release on both ends"
        );
        return Err(Error::new(Status::VersionMismatch, text));
    }
    let parse = || {
        let body = bytes
            .get(LENGTH_PREFIX..len)
            .filter(|_| prefix[2] == kind as u8)?;
        let (fields, mut rest) = T::read_from_prefix(body).ok()?;
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let name = str::from_utf8(take_counted(&mut rest)?).ok()?;
            entries.push((name, take_counted(&mut rest)?));
        }
        Some((fields, entries))
    };
    parse().ok_or_else(|| kind.malformed())
}

fn take_counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = *bytes.split_off_first()?;
    bytes.split_off(..usize::from(len))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Vec<u8> {
        pack(
            Kind::Address,
            &7u64,
            &vec![("one", &[1, 2][..]), ("two", &[][..])],
        )
    }

    #[test]
    fn round_trips_and_states_its_length() {
        let mut bytes = sample();
        assert_eq!(packed_len(bytes.first_chunk().unwrap()), Ok(bytes.len()));
        bytes.extend([9; 5]);
        let (fields, entries) = unpack::<u64>(Kind::Address, &bytes).unwrap();
        assert_eq!(
            (fields, entries),
            (7, vec![("one", &[1, 2][..]), ("two", &[][..])])
        );
    }

    #[test]
    fn refuses_cut_foreign_and_newer_bytes() {
        let mut bytes = sample();
        let status = |kind, bytes: &[u8]| unpack::<u64>(kind, bytes).unwrap_err().status();
        for len in 0..bytes.len() {
            assert_eq!(status(Kind::Address, &bytes[..len]), Status::InvalidAddress);
        }
        assert_eq!(status(Kind::Key, &bytes), Status::InvalidAddress);
        bytes[3] += 1;
        assert_eq!(status(Kind::Address, &bytes), Status::VersionMismatch);
    }
}
