//! A client of PMI-1's wire protocol: lines of `key=value` words, each request answered by one line.

use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use socket2::Socket;

use crate::comm::error::{CommError, OrSystem, Result};
use crate::comm::net::socket::write_all;

const KEY: &str = "rankwise-group";
const MAX_LINE: u64 = 4096;

/// Hands rank 0's `id` to all ranks through the starter's store, and ends the PMI session.
pub fn share(fd: i32, id: Option<String>, timeout: Duration) -> Result<String> {
    let mut pmi = Pmi::open(fd, timeout)?;
    pmi.ask("init", " pmi_version=1 pmi_subversion=1", "response_to_init")?;
    let store = field(&pmi.ask("get_my_kvsname", "", "my_kvsname")?, "kvsname").unwrap_or_default().to_owned();
    if let Some(id) = &id {
        pmi.ask("put", &format!(" kvsname={store} key={KEY} value={id}"), "put_result")?;
    }
    pmi.ask("barrier_in", "", "barrier_out")?;
    let reply = pmi.ask("get", &format!(" kvsname={store} key={KEY}"), "get_result")?;
    pmi.ask("finalize", "", "finalize_ack")?;
    Ok(field(&reply, "value").unwrap_or_default().to_owned())
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

struct Pmi {
    socket: BufReader<Socket>,
    timeout: Duration,
}

impl Pmi {
    fn open(fd: i32, timeout: Duration) -> Result<Self> {
        use std::os::unix::fs::FileTypeExt;
        if !std::fs::metadata(format!("/proc/self/fd/{fd}")).is_ok_and(|file| file.file_type().is_socket()) {
            return Err(CommError::Invalid(format!(
                "PMI_FD is {fd}, which is not an open socket: a wrapper closed it, or this is the child of a rank \
                 and should run without PMI_FD"
            )));
        }
        // SAFETY: the descriptor is open, and the starter gave it to this process for this use.
        let inherited = unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) };
        fcntl(inherited, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).or_system("use PMI_FD")?;
        let socket = Socket::from(inherited.try_clone_to_owned().or_system("use PMI_FD")?);
        socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(Some(timeout))).or_system("use PMI_FD")?;
        Ok(Self { socket: BufReader::new(socket), timeout })
    }

    /// No error quotes a line, as it may hold the group's secret.
    fn ask(&mut self, command: &str, arguments: &str, expected: &str) -> Result<String> {
        let mut reply = String::new();
        let sent = write_all(self.socket.get_ref(), format!("cmd={command}{arguments}\n").as_bytes());
        let problem = match sent.and_then(|()| self.socket.by_ref().take(MAX_LINE).read_line(&mut reply)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                format!("no answer in {:?}, so some rank has not started to join", self.timeout)
            }
            Err(error) => error.to_string(),
            Ok(0) => "the starter closed the connection".into(),
            Ok(_) if field(&reply, "cmd") == Some(expected) && field(&reply, "rc").is_none_or(|rc| rc == "0") => {
                return Ok(reply);
            }
            Ok(_) => "the starter refused it".into(),
        };
        Err(CommError::System(format!("the PMI request `{command}` failed: {problem}")))
    }
}
