//! Serves one UDP socket.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{net::UdpSocket, task::JoinSet};
use tracing::debug;

use crate::{
    responder::{Reply, Responder},
    wire::{MAX_QUERY, Transport},
};

/// Keeps an error that persists, such as a lack of memory, from becoming a busy loop.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

pub async fn serve(socket: UdpSocket, responder: Arc<Responder>) -> Infallible {
    let socket = Arc::new(socket);
    let mut buffer = vec![0; MAX_QUERY];
    let mut waiting = JoinSet::new();
    loop {
        let received = tokio::select! {
            biased;
            Some(_) = waiting.join_next() => continue,
            received = socket.recv_from(&mut buffer) => received,
        };
        match received {
            Ok((length, client)) => match responder.respond(&buffer[..length], client.ip(), Transport::Udp) {
                Reply::Now(reply) => send(&socket, reply, client),
                Reply::Later(reply) => {
                    let socket = socket.clone();
                    waiting.spawn(async move { send(&socket, reply.await, client) });
                }
            },
            Err(error) => {
                debug!(%error, "cannot receive a DNS query");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

/// Drops the reply if the socket is full. The client will ask again, whereas waiting would stall every other client.
fn send(socket: &UdpSocket, reply: Option<Vec<u8>>, client: SocketAddr) {
    // Straight to the kernel: the runtime would also refuse a socket that it has merely not yet seen writable.
    if let Some(Err(error)) = reply.map(|reply| socket2::SockRef::from(socket).send_to(&reply, &client.into())) {
        debug!(%error, %client, "cannot send a DNS reply");
    }
}
