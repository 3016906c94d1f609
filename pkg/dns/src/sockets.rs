//! Binds the server's sockets, ahead of any runtime and of dropping privileges.

use std::{
    io,
    net::{SocketAddr, TcpListener, UdpSocket},
};

use socket2::{Domain, Socket, Type};

use crate::Error;

const TCP_BACKLOG: i32 = 256;
/// Room for the burst of queries when many pods start at once. The kernel lowers it to `net.core.rmem_max`.
const UDP_BUFFER: usize = 1 << 20;
/// How often to draw a port that is free for both protocols, when the caller leaves the choice to the kernel.
const PORT_DRAWS: usize = 16;

/// A UDP socket and a TCP listener for each address.
#[derive(Debug)]
pub struct Sockets {
    pub(crate) pairs: Vec<Pair>,
}

#[derive(Debug)]
pub(crate) struct Pair {
    pub address: SocketAddr,
    pub udp: UdpSocket,
    pub tcp: TcpListener,
}

impl Sockets {
    /// Binds every address, or none. Port 0 picks a port that is free for both protocols.
    ///
    /// Wildcard addresses are refused: a reply could then leave from another address than the query came to, and would
    /// not find its way back through the Service's address translation.
    pub fn bind(listen: &[SocketAddr]) -> Result<Self, Error> {
        if listen.is_empty() {
            return Err(Error::NoListenAddress);
        }
        Ok(Self { pairs: listen.iter().copied().map(bind_pair).collect::<Result<_, _>>()? })
    }

    /// The bound addresses, in the order given.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.pairs.iter().map(|pair| pair.address).collect()
    }
}

fn bind_pair(address: SocketAddr) -> Result<Pair, Error> {
    if address.ip().is_unspecified() {
        return Err(Error::WildcardAddress { address });
    }
    let failed = |protocol| move |source| Error::Bind { protocol, address, source };
    let mut draws = if address.port() == 0 { PORT_DRAWS } else { 1 };
    loop {
        let udp = bind_udp(address).map_err(failed("UDP"))?;
        let bound = udp.local_addr().map_err(failed("UDP"))?;
        draws -= 1;
        match bind_tcp(bound) {
            Ok(tcp) => return Ok(Pair { address: bound, udp, tcp }),
            Err(error) if draws == 0 => return Err(failed("TCP")(error)),
            Err(_) => {}
        }
    }
}

fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = open(address, Type::DGRAM)?;
    socket.set_recv_buffer_size(UDP_BUFFER)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = open(address, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(TCP_BACKLOG)?;
    Ok(socket.into())
}

fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        // Just after boot the address may still be undergoing duplicate address detection.
        socket.set_freebind_v6(true)?;
    }
    Ok(socket)
}
