//! The handshake by which both ends of a connection prove that they hold the group's secret, without sending it.
//!
//! ```text
//! caller → MAGIC, nonce
//! callee → nonce, HMAC(secret, "callee", both nonces, the callee's name)
//! caller → HMAC(secret, "caller", both nonces, the callee's name)
//! ```
//!
//! All of it has a fixed size, so nothing from a stranger is parsed. The name keeps a call from succeeding at another
//! rank of the group that happens to have the same address and port.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use socket2::Socket;

use super::socket::{read_array, write_all};

const MAGIC: [u8; 8] = *b"rankwise";

type Nonce = [u8; 16];

/// The group's secret. It has no `Debug`, so it can't be logged by accident.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn random() -> Self {
        Self(rand::random())
    }

    fn proof(&self, role: &[u8; 6], nonces: [&Nonce; 2], name: &[u8; 16]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(role).chain_update(nonces[0]).chain_update(nonces[1]).chain_update(name)
    }

    /// The caller's side, towards the rank called `name`.
    pub fn call(&self, socket: &Socket, name: &[u8; 16]) -> io::Result<()> {
        let ours: Nonce = rand::random();
        write_all(socket, &[&MAGIC[..], &ours].concat())?;
        let theirs = read_array(socket)?;
        verify(self.proof(b"callee", [&ours, &theirs], name), socket)?;
        write_all(socket, &self.proof(b"caller", [&ours, &theirs], name).finalize().into_bytes())
    }

    /// The side of the rank called `name`.
    pub fn answer(&self, socket: &Socket, name: &[u8; 16]) -> io::Result<()> {
        if read_array(socket)? != MAGIC {
            return Err(stranger());
        }
        let (theirs, ours): (Nonce, Nonce) = (read_array(socket)?, rand::random());
        let proof = self.proof(b"callee", [&theirs, &ours], name).finalize().into_bytes();
        write_all(socket, &[&ours[..], &proof].concat())?;
        verify(self.proof(b"caller", [&theirs, &ours], name), socket)
    }
}

fn verify(expected: Hmac<Sha256>, socket: &Socket) -> io::Result<()> {
    expected.verify_slice(&read_array::<32>(socket)?).map_err(|_| stranger())
}

fn stranger() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the other end is not the expected rank of this group")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Socket, Socket) {
        Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap()
    }

    fn shake(caller: &Secret, called: u8, callee: &Secret, name: u8) -> [bool; 2] {
        let (a, b) = pair();
        std::thread::scope(|scope| {
            let call = scope.spawn(move || caller.call(&a, &[called; 16]).is_ok());
            let answered = callee.answer(&b, &[name; 16]).is_ok();
            [call.join().unwrap(), answered]
        })
    }

    #[test]
    fn only_the_same_secret_and_the_intended_rank_pass() {
        let secret = Secret::random();
        assert_eq!(shake(&secret, 1, &secret, 1), [true, true]);
        assert_eq!(shake(&Secret::random(), 1, &secret, 1), [false, false]);
        assert_eq!(shake(&secret, 1, &secret, 2), [false, false]);
    }

    #[test]
    fn the_callees_own_proof_does_not_admit_a_caller() {
        let (a, b) = pair();
        let callee = std::thread::spawn(move || Secret::random().answer(&b, &[0; 16]));
        write_all(&a, &[&MAGIC[..], &[0; 16]].concat()).unwrap();
        write_all(&a, &read_array::<48>(&a).unwrap()[16..]).unwrap();
        assert_eq!(callee.join().unwrap().unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }
}
