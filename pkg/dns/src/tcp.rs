//! Serves one TCP listener: pipelined queries, each answered as soon as it can be.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::StreamExt;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::codec::LengthDelimitedCodec;
use tracing::debug;

use crate::{
    lock,
    responder::{Reply, Responder},
    wire::{self, MAX_QUERY, Transport},
};

const MAX_CONNECTIONS: usize = 256;
const MAX_CONNECTIONS_PER_CLIENT: usize = 64;
/// Queries of one connection that wait for an upstream. Beyond this the connection is not read.
const MAX_PIPELINED: usize = 16;
/// How long a client may take to send a whole query, or to take a whole reply.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps a lack of file descriptors from becoming a busy loop.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The open connections of each client, over all listeners.
#[derive(Default)]
pub struct Connections(Mutex<HashMap<IpAddr, usize>>);

struct Slot {
    connections: Arc<Connections>,
    client: IpAddr,
}

impl Connections {
    fn reserve(self: &Arc<Self>, client: IpAddr) -> Option<Slot> {
        let mut open = lock(&self.0);
        if open.values().sum::<usize>() >= MAX_CONNECTIONS || open.get(&client) >= Some(&MAX_CONNECTIONS_PER_CLIENT) {
            return None;
        }
        *open.entry(client).or_default() += 1;
        Some(Slot { connections: self.clone(), client })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut open = lock(&self.connections.0);
        if let Some(count @ 2..) = open.remove(&self.client) {
            open.insert(self.client, count - 1);
        }
    }
}

pub async fn serve(listener: TcpListener, responder: Arc<Responder>, connections: Arc<Connections>) -> Infallible {
    let mut tasks = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = tasks.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let (mut stream, client) = match accepted {
            Ok((stream, peer)) => (stream, peer.ip()),
            Err(error) => {
                debug!(%error, "cannot accept a DNS connection");
                sleep(PAUSE_AFTER_ERROR).await;
                continue;
            }
        };
        if !responder.admits(client) {
            continue;
        }
        let Some(slot) = connections.reserve(client) else { continue };
        let responder = responder.clone();
        tasks.spawn(async move {
            let outcome = async {
                stream.set_nodelay(true)?;
                let (reader, writer) = stream.split();
                converse(reader, writer, client, &responder).await
            };
            if let Err(error) = outcome.await {
                debug!(%error, %client, "DNS connection ended");
            }
            drop(slot);
        });
    }
}

async fn converse(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    client: IpAddr,
    responder: &Responder,
) -> io::Result<()> {
    let mut queries =
        LengthDelimitedCodec::builder().length_field_type::<u16>().max_frame_length(MAX_QUERY).new_read(reader);
    // Tasks, not futures polled here: other clients may share their lookups, and must not wait on our writes.
    let mut waiting = JoinSet::new();
    let mut reading = true;
    while reading || !waiting.is_empty() {
        let reply = tokio::select! {
            Some(reply) = waiting.join_next() => reply?,
            query = queries.next(), if reading && waiting.len() < MAX_PIPELINED => {
                let Some(query) = query else {
                    reading = false;
                    continue;
                };
                match responder.respond(&query?, client, Transport::Tcp) {
                    Reply::Now(reply) => reply,
                    Reply::Later(reply) => {
                        waiting.spawn(reply);
                        continue;
                    }
                }
            }
            () = sleep(IDLE_TIMEOUT), if waiting.is_empty() => return Ok(()),
        };
        let reply = reply.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "not a DNS query"))?;
        timeout(IDLE_TIMEOUT, writer.write_all(&wire::frame(&reply)?)).await??;
    }
    Ok(())
}

#[cfg(test)]
mod tests;
