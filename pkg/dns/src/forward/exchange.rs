//! Asks one upstream one question.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use hickory_proto::{
    op::{Header, Message, MessageType, OpCode, Query, ResponseCode},
    serialize::binary::{BinDecodable, BinDecoder},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
};

use super::Question;
use crate::wire;

/// More than we advertise, for upstreams that overlook the advertisement. A reply that fills it is fetched over TCP.
const UDP_BUFFER: usize = 4096;

pub struct Received {
    pub packet: Vec<u8>,
    pub message: Message,
}

/// Waits for as long as it takes: the caller sets the deadline. Holds one socket at a time.
pub async fn exchange(upstream: SocketAddr, question: &Question) -> io::Result<Received> {
    let received = ask(upstream, &render_query(question, true)?).await?;
    // Some home routers still do not know EDNS.
    if received.message.response_code == ResponseCode::FormErr && received.message.edns.is_none() {
        return ask(upstream, &render_query(question, false)?).await;
    }
    Ok(received)
}

/// Sends a question whose reply is of no interest.
pub async fn send_only(upstream: SocketAddr, question: &Question) -> io::Result<()> {
    let packet = render_query(question, true)?.to_vec().map_err(io::Error::other)?;
    connect(upstream).await?.send(&packet).await.map(drop)
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(bytes)
}

fn render_query(question: &Question, edns: bool) -> io::Result<Message> {
    let mut query = Message::new(u16::from_ne_bytes(random()?), MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.metadata.authentic_data = edns;
    query.metadata.checking_disabled = question.checking_disabled;
    query.queries.push(Query::query(question.name.clone(), question.kind));
    query.edns = edns.then(|| wire::edns(question.dnssec_ok));
    Ok(query)
}

async fn ask(upstream: SocketAddr, query: &Message) -> io::Result<Received> {
    let request = query.to_vec().map_err(io::Error::other)?;
    let mut packet = over_udp(upstream, query, &request).await?;
    if wire::is_truncated(&packet) || packet.len() == UDP_BUFFER {
        packet = over_tcp(upstream, &request).await?;
        if !replies_to(query, &packet) || wire::is_truncated(&packet) {
            return Err(io::Error::other("the reply over TCP is truncated or answers another query"));
        }
    }
    let message = Message::from_vec(&packet).map_err(io::Error::other)?;
    Ok(Received { packet, message })
}

/// A socket of its own for each query: the kernel picks a random port, and lets only the upstream's packets in.
async fn connect(upstream: SocketAddr) -> io::Result<UdpSocket> {
    let any = if upstream.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
    socket.connect(upstream).await?;
    Ok(socket)
}

async fn over_udp(upstream: SocketAddr, query: &Message, request: &[u8]) -> io::Result<Vec<u8>> {
    let socket = connect(upstream).await?;
    socket.send(request).await?;
    let mut buffer = vec![0; UDP_BUFFER];
    loop {
        let length = socket.recv(&mut buffer).await?;
        // Keep listening after a mismatch, or a forged packet could make the real reply go unheard.
        if replies_to(query, &buffer[..length]) {
            return Ok(buffer[..length].to_vec());
        }
    }
}

async fn over_tcp(upstream: SocketAddr, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(upstream).await?;
    stream.write_all(&wire::frame(request)?).await?;
    let mut packet = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut packet).await?;
    Ok(packet)
}

/// Reads no further than the question, since a truncated reply may end in the middle of a record.
fn replies_to(query: &Message, packet: &[u8]) -> bool {
    let mut decoder = BinDecoder::new(packet);
    let Ok(header) = Header::read(&mut decoder) else { return false };
    let same_question = match header.counts.queries {
        // A failure often comes without the question. It is never cached or passed on, so nothing rests on it.
        0 => !is_conclusive(header.response_code),
        1 => Query::read(&mut decoder).is_ok_and(|question| query.queries == [question]),
        _ => false,
    };
    same_question
        && header.id == query.id
        && header.message_type == MessageType::Response
        && header.op_code == OpCode::Query
}

/// Whether the code says something about the name, rather than about the server.
pub fn is_conclusive(code: ResponseCode) -> bool {
    matches!(code, ResponseCode::NoError | ResponseCode::NXDomain)
}
