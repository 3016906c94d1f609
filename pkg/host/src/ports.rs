//! Finds out early that a port is taken, before the program that needs it would.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};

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

/// The ports of one protocol at which a program on this machine waits for other machines. `protocol` is `tcp` or `udp`.
pub fn load_open(protocol: &str) -> BTreeSet<u16> {
    // A kernel without IPv6 has no table for it.
    let tables = ["", "6"].map(|family| std::fs::read_to_string(format!("/proc/net/{protocol}{family}")));
    tables.iter().flatten().flat_map(|table| table.lines().filter_map(open_port)).collect()
}

fn open_port(row: &str) -> Option<u16> {
    let mut columns = row.split_whitespace().skip(1);
    let ((address, port), peer) = (columns.next()?.split_once(':')?, columns.next()?);
    // The kernel prints each group of four bytes as a number in the machine's own order.
    let words = (0..address.len()).step_by(8).map(|at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok());
    let bytes = words.map(|word| word.map(u32::to_ne_bytes)).collect::<Option<Vec<_>>>()?.concat();
    let address =
        <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    let is_open = peer.ends_with(":0000") && !address.ok()?.to_canonical().is_loopback();
    u16::from_str_radix(port, 16).ok().filter(|_| is_open)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listeners_that_other_machines_can_reach_are_open() {
        let rows = [
            "  sl  local_address rem_address   st",
            "0: 00000000:0016 00000000:0000 0A",
            "1: 0100007F:0035 00000000:0000 0A",
            "2: 026433C6:0016 016433C6:C350 01",
            "3: 00000000000000000000000001000000:0050 00000000000000000000000000000000:0000 0A",
            "4: 00000000000000000000000000000000:192B 00000000000000000000000000000000:0000 0A",
        ];
        assert_eq!(Vec::from_iter(rows.into_iter().filter_map(open_port)), [22, 6443]);
    }
}
