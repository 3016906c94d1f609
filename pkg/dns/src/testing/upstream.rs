//! A DNS server on loopback that does as the test says.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record},
};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
    task::JoinSet,
};

use super::LOOPBACK;
use crate::{
    Sockets,
    wire::{Transport, frame},
};

pub struct Upstream {
    pub address: SocketAddr,
    heard: Arc<Mutex<Vec<(SocketAddr, Message)>>>,
    _tasks: JoinSet<()>,
}

impl Upstream {
    /// Sends every message that `script` returns.
    pub fn start(script: impl Fn(&Message, Transport) -> Vec<Message> + Send + Sync + 'static) -> Self {
        let pair = Sockets::bind(&[SocketAddr::new(LOOPBACK, 0)]).unwrap().pairs.remove(0);
        let (udp, tcp) = (UdpSocket::from_std(pair.udp).unwrap(), TcpListener::from_std(pair.tcp).unwrap());
        let heard = Arc::new(Mutex::new(Vec::new()));
        let log = heard.clone();
        let play = move |packet: &[u8], peer, transport| -> Vec<Vec<u8>> {
            let query = Message::from_vec(packet).unwrap();
            log.lock().unwrap().push((peer, query.clone()));
            script(&query, transport).iter().map(|reply| reply.to_vec().unwrap()).collect()
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let mut buffer = [0; 512];
            loop {
                tokio::select! {
                    Ok((length, peer)) = udp.recv_from(&mut buffer) => {
                        for reply in play(&buffer[..length], peer, Transport::Udp) {
                            udp.send_to(&reply, peer).await.unwrap();
                        }
                    }
                    Ok((mut stream, peer)) = tcp.accept() => {
                        let length = stream.read_u16().await.unwrap().into();
                        stream.read_exact(&mut buffer[..length]).await.unwrap();
                        for reply in play(&buffer[..length], peer, Transport::Tcp) {
                            stream.write_all(&frame(&reply).unwrap()).await.unwrap();
                        }
                    }
                }
            }
        });
        Self { address: pair.address, heard, _tasks: tasks }
    }

    pub fn answering(address: &'static str) -> Self {
        Self::start(move |query, _| vec![reply(query, &[address])])
    }

    pub fn silent() -> Self {
        Self::start(|_, _| vec![])
    }

    pub fn heard(&self) -> Vec<(SocketAddr, Message)> {
        self.heard.lock().unwrap().clone()
    }
}

pub fn reply(query: &Message, addresses: &[&str]) -> Message {
    let record =
        |address: &&str| Record::from_rdata(query.queries[0].name.clone(), 300, RData::A(address.parse().unwrap()));
    let mut reply = query.clone().into_response();
    reply.answers = addresses.iter().map(record).collect();
    reply
}

pub fn failure(query: &Message, code: ResponseCode) -> Message {
    let mut reply = reply(query, &[]);
    reply.metadata.response_code = code;
    reply
}

pub fn resolv_conf(upstreams: &[SocketAddr]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    rewrite(&file, upstreams);
    file
}

pub fn rewrite(file: &NamedTempFile, upstreams: &[SocketAddr]) {
    let lines: Vec<_> = upstreams.iter().map(|upstream| format!("nameserver {upstream}\n")).collect();
    std::fs::write(file, lines.concat()).unwrap();
}
