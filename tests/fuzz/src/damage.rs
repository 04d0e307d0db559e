//! Changes to valid bytes, which reach deeper than bytes made from nothing.

use arbitrary::Arbitrary;

#[derive(Arbitrary, Debug)]
enum Edit {
    Flip(u16, u8),
    Write(u16, Vec<u8>),
    Insert(u16, Vec<u8>),
    Remove(u16, u8),
    Cut(u16),
}

#[derive(Arbitrary, Debug)]
pub struct Damage(Vec<Edit>);

impl Damage {
    pub fn to(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for edit in &self.0 {
            let len = bytes.len();
            let span = |at: u16, count: usize| {
                let start = usize::from(at) % (len + 1);
                start..len.min(start + count)
            };
            match edit {
                Edit::Flip(at, bits) => bytes[span(*at, 1)].iter_mut().for_each(|it| *it ^= bits),
                Edit::Write(at, new) => drop(bytes.splice(span(*at, new.len()), new.clone())),
                Edit::Insert(at, new) => drop(bytes.splice(span(*at, 0), new.clone())),
                Edit::Remove(at, count) => drop(bytes.drain(span(*at, usize::from(*count)))),
                Edit::Cut(at) => bytes.truncate(span(*at, 0).start),
            }
        }
        bytes
    }

    /// The same for a worker address or a key, which goes on stating its own length.
    pub fn to_packed(&self, bytes: &[u8]) -> Vec<u8> {
        let mut damaged = self.to(bytes);
        let len = (damaged.len() as u16).to_le_bytes();
        if let Some(stated) = damaged.get_mut(4..6).filter(|it| **it == bytes[4..6]) {
            stated.copy_from_slice(&len);
        }
        damaged
    }
}
