//! Tells whoever started this process how that went.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Names a file for the error with which this process ends, where an installer or an upgrade looks for it.
pub const LAST_WORDS_VARIABLE: &str = "CORACLE_LAST_WORDS";

pub fn notify_failure(message: &str) {
    // The log has it in any case.
    std::env::var_os(LAST_WORDS_VARIABLE).into_iter().for_each(|path| _ = std::fs::write(path, message));
}

/// It does nothing unless systemd asked for it.
pub fn notify_ready() -> std::io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
