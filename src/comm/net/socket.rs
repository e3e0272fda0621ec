//! Blocking reads and writes of bounded frames, and passing a descriptor.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::comm::retry;

/// The largest frame, which holds the roster of some 10,000 ranks.
const MAX_FRAME: usize = 8 << 20;

/// Never raises SIGPIPE, whatever the program has done with that signal.
pub fn write_all(socket: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn read_array<const N: usize>(mut socket: &Socket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

/// A value after its length.
pub fn frame(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(value, vec![0; 4]).map_err(io::Error::other)?;
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

pub fn read_frame<T: DeserializeOwned>(mut socket: &Socket) -> io::Result<T> {
    let len = u32::from_le_bytes(read_array(socket)?) as usize;
    if len > MAX_FRAME {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {len} bytes is too long")));
    }
    let mut bytes = vec![0; len];
    socket.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Whether the socket becomes ready, or closes, within `limit`.
pub fn is_ready(socket: &Socket, flags: PollFlags, limit: Duration) -> bool {
    any_ready(&mut [PollFd::new(socket.as_fd(), flags)], limit)
}

pub fn any_ready(sockets: &mut [PollFd], limit: Duration) -> bool {
    nix::poll::poll(sockets, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)).is_ok_and(|ready| ready > 0)
}

pub fn send_descriptor(socket: &Socket, fd: BorrowedFd) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(&[fd.as_raw_fd()])];
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

pub fn receive_descriptor(socket: &Socket) -> io::Result<OwnedFd> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(i32));
    let mut data = [IoSliceMut::new(&mut byte)];
    let (from, flags) = (socket.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
    match retry(|| Ok(recvmsg::<()>(from, &mut data, Some(&mut space), flags)?.cmsgs()?.next()))? {
        // SAFETY: the kernel has just made this descriptor for us, and nothing else owns it.
        Some(ControlMessageOwned::ScmRights(fds)) if fds.len() == 1 => Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) }),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_frame_is_refused_before_it_is_read() {
        let (a, b) = Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
        write_all(&a, &frame(&"fits").unwrap()).unwrap();
        write_all(&a, &u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(read_frame::<String>(&b).unwrap(), "fits");
        assert_eq!(read_frame::<String>(&b).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
