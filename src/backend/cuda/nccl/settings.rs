//! What NCCL takes only from the environment, and tells only in its log.
//!
//! To learn its transports, NCCL is given a settings file that sends its log to memory. Only NCCL 2.23 and later read
//! such a file, which matters: older ones would print their version among the results on standard output.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::OnceLock;

use nix::sys::memfd::{MFdFlags, memfd_create};

const INTERFACE: &str = "NCCL_SOCKET_IFNAME";
const SETTINGS_FILE: &str = "NCCL_CONF_FILE";
/// Begins every setting of the log.
const DEBUG: &str = "NCCL_DEBUG";

/// Our settings file and NCCL's log.
static FILES: OnceLock<[File; 2]> = OnceLock::new();

/// Has NCCL use the network `interface`, and lets start-up say which transports it takes. The user's own
/// `NCCL_SOCKET_IFNAME` and `NCCL_DEBUG` stay in force. It loads nothing.
///
/// # Safety
/// It sets variables, so no other thread may be using the environment.
pub unsafe fn configure_nccl(interface: Option<&str>) {
    if let Some(name) = interface.filter(|_| std::env::var_os(INTERFACE).is_none()) {
        // SAFETY: the caller vouches for it. Without the sign, NCCL would take the name for a prefix.
        unsafe { std::env::set_var(INTERFACE, format!("={name}")) };
    }
    if let Some(files) = redirect_log() {
        // SAFETY: as above.
        unsafe { std::env::set_var(SETTINGS_FILE, path(&FILES.get_or_init(|| files)[0])) };
    }
}

/// Our file stands in for the user's, so it begins with a copy of that.
fn redirect_log() -> Option<[File; 2]> {
    let named = std::env::var_os(SETTINGS_FILE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let read = |path: Option<PathBuf>| path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
    let users = read(named.or_else(|| Some(dirs::home_dir()?.join(".nccl.conf"))));
    let sets_log = |text: &[u8]| text.split(|&byte| byte == b'\n').any(|line| line.starts_with(DEBUG.as_bytes()));
    let in_environment = std::env::vars_os().any(|(name, _)| sets_log(name.as_encoded_bytes()));
    if in_environment || sets_log(&users) || sets_log(&read(Some("/etc/nccl.conf".into()))) {
        return None;
    }
    let create = |name| memfd_create(name, MFdFlags::MFD_CLOEXEC).ok().map(File::from);
    let (mut settings, log) = (create("nccl-settings")?, create("nccl-log")?);
    let ours = format!("\n{DEBUG}=INFO\n{DEBUG}_SUBSYS=INIT\n{DEBUG}_FILE={}\n", path(&log));
    settings.write_all(&[&users, ours.as_bytes()].concat()).ok()?;
    std::fs::exists(path(&log)).ok()?.then_some([settings, log])
}

fn path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// What NCCL has logged in this process so far.
pub(super) fn log() -> Vec<u8> {
    FILES.get().and_then(|[_, log]| std::fs::read(path(log)).ok()).unwrap_or_default()
}

/// The transports of the connections in `log`, such as `P2P/CUMEM` or `NET/IB/GDRDMA`, without the adapters' numbers.
pub(super) fn transports(log: &[u8]) -> BTreeSet<String> {
    let transport = |line: &str| {
        let (_, transport) = line.split_once(" Channel ")?.1.split_once(" via ")?;
        let names = transport.split_whitespace().next()?.split('/').filter(|it| !it.starts_with(char::is_numeric));
        Some(names.collect::<Vec<_>>().join("/"))
    };
    String::from_utf8_lossy(log).lines().filter_map(transport).collect()
}

/// The last warning in `log`, which is where NCCL gives the cause of an error.
pub(super) fn last_warning(log: &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(log).rsplit_once("NCCL WARN ")?.1.lines().next()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &[u8] = b"a:7:9 [0] NCCL INFO Channel 00/02 :    0   1\n\
        a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n\
        a:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/direct pointer\n\
        a:7:9 [0] NCCL INFO Channel 00/0 : 9[1] -> 0[0] [receive] via NET/IB/3/GDRDMA\n\
        a:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 9[1] [send] via NET/IB/0(1)/GDRDMA\n\
        \n[2025-01-01 10:00:00] a:7:9 [0] misc/socket.cc:50 NCCL WARN Connection closed by remote peer\n\
        a:7:9 [0] NCCL INFO transport/net.cc:12 -> 6\n";

    #[test]
    fn the_log_gives_each_transport_once_and_the_cause_of_an_error() {
        assert_eq!(Vec::from_iter(transports(LOG)), ["NET/IB/GDRDMA", "P2P/CUMEM", "P2P/direct"]);
        assert_eq!(last_warning(LOG).unwrap(), "Connection closed by remote peer");
        assert_eq!(last_warning(&LOG[..100]), None);
    }
}
