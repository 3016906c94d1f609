//! Finds out early that a port is taken, before the program that needs it would.

use std::io;
use std::net::{SocketAddr, TcpListener};

#[derive(Debug, thiserror::Error)]
#[error("port {port}, which {user} needs, is in use; stop what holds it (`ss -ltnp sport = {port}`), or {otherwise}")]
pub struct PortInUse {
    pub port: u16,
    pub user: &'static str,
    /// How to choose another port.
    pub otherwise: &'static str,
}

/// Port 0 stands for a listener that is turned off. Other reasons not to bind are left for the program to report.
pub fn check_free(address: SocketAddr, user: &'static str, otherwise: &'static str) -> Result<(), PortInUse> {
    match TcpListener::bind(address) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            Err(PortInUse { port: address.port(), user, otherwise })
        }
        _ => Ok(()),
    }
}
