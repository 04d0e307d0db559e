//! The proof that a client and a listener share a key.
//!
//! Each end sends a fresh nonce, and then an HMAC-SHA-256 of its role and both nonces. The client
//! proves itself first, so a stranger at the port learns nothing. It shows its worker address only
//! after the server's proof.

use std::fs::File;
use std::io::Read;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use ucs::{Error, Result, Status};

const KEY_LEN: std::ops::RangeInclusive<usize> = 16..=4096;

pub(super) type Nonce = [u8; 32];

#[derive(Clone, Copy)]
pub(super) enum Role {
    Client,
    Server,
}

#[derive(Clone)]
pub(super) struct SharedKey(Hmac<Sha256>);

impl SharedKey {
    /// The key in the file that `UCX_LISTENER_KEY_FILE` names, if it names one.
    pub fn load(path: &str) -> Result<Option<Self>> {
        if path.is_empty() {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(*KEY_LEN.end() as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| {
                Error::os(format_args!("read UCX_LISTENER_KEY_FILE {path:?}"), cause)
            })?;
        // Editors and shells differ in how they end a line.
        let key = bytes.trim_ascii();
        if key.len() < *KEY_LEN.start() || bytes.len() > *KEY_LEN.end() {
            let text = format!(
                "UCX_LISTENER_KEY_FILE {path:?} must hold {} to {} bytes; \
                 fill it with `head -c 32 /dev/urandom | base64`",
                KEY_LEN.start(),
                KEY_LEN.end()
            );
            return Err(Error::new(Status::InvalidParam, text));
        }
        let mac = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        Ok(Some(Self(mac)))
    }

    /// What both proofs of one connection are made from.
    pub fn challenge(&self, client: &Nonce, server: &Nonce) -> Challenge {
        let parts: [&[u8]; 3] = [b"Ferrux listener 1", client, server];
        Challenge(parts.iter().fold(self.0.clone(), Mac::chain_update))
    }
}

pub(super) struct Challenge(Hmac<Sha256>);

impl Challenge {
    fn of(&self, role: Role) -> Hmac<Sha256> {
        self.0.clone().chain_update([role as u8])
    }

    pub fn proof(&self, role: Role) -> [u8; 32] {
        self.of(role).finalize().into_bytes().into()
    }

    /// Takes the same time wherever a wrong proof differs.
    pub fn is_met(&self, role: Role, proof: &[u8]) -> bool {
        self.of(role).verify_slice(proof).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_serves_one_key_role_and_pair_of_nonces() {
        let key = |text: &[u8]| SharedKey(Hmac::new_from_slice(text).unwrap());
        let (right, wrong) = (key(b"0123456789abcdef"), key(b"0123456789abcdeg"));
        let challenge = right.challenge(&[1; 32], &[2; 32]);
        let proof = challenge.proof(Role::Client);
        assert!(challenge.is_met(Role::Client, &proof));
        assert!(!challenge.is_met(Role::Server, &proof), "reflected");
        assert!((0..32).all(|len| !challenge.is_met(Role::Client, &proof[..len])));
        for other in [
            wrong.challenge(&[1; 32], &[2; 32]),
            right.challenge(&[1; 32], &[3; 32]),
            right.challenge(&[3; 32], &[2; 32]),
            right.challenge(&[2; 32], &[1; 32]),
        ] {
            assert!(!other.is_met(Role::Client, &proof));
        }
    }
}
