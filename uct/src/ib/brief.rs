//! Payloads so short that a few moves copy them. A send of one calls no function, and so saves no
//! registers either.

#[derive(Clone, Copy)]
pub struct Brief<'a>(&'a [u8]);

impl<'a> Brief<'a> {
    pub const MAX: usize = 32;

    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        (bytes.len() <= Self::MAX).then_some(Self(bytes))
    }

    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    /// Fills the start of `room`, as two words that may overlap.
    #[inline(always)]
    pub fn copy_to(self, room: &mut [u8; Brief::MAX]) {
        #[inline(always)]
        fn ends<const N: usize>(bytes: &[u8], room: &mut [u8]) {
            let (last, len) = (bytes.len() - N, bytes.len());
            room[..N].copy_from_slice(&bytes[..N]);
            room[last..len].copy_from_slice(&bytes[last..]);
        }
        match self.0.len() {
            8..=16 => ends::<8>(self.0, room),
            17.. => ends::<16>(self.0, room),
            4.. => ends::<4>(self.0, room),
            2.. => ends::<2>(self.0, room),
            1 => ends::<1>(self.0, room),
            0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Brief;

    #[test]
    fn every_length_is_copied_and_no_more() {
        let bytes: Vec<u8> = (1..=33).collect();
        for len in 0..=Brief::MAX {
            let mut room = [0; Brief::MAX];
            Brief::new(&bytes[..len]).unwrap().copy_to(&mut room);
            assert_eq!(room[..len], bytes[..len]);
            assert!(room[len..].iter().all(|&byte| byte == 0));
        }
        assert!(Brief::new(&bytes).is_none());
    }
}
