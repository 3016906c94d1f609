//! The whole server, over real sockets on loopback.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use hickory_proto::op::{Message, ResponseCode};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc::UnboundedReceiver,
    task::JoinHandle,
    time::timeout,
};

use super::*;
use crate::{
    testing::{
        LOOPBACK, Log, api, data, query, sample,
        upstream::{Upstream, resolv_conf, rewrite},
    },
    wire,
};

/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(30);

struct Server {
    address: SocketAddr,
    resolv_conf: NamedTempFile,
    calls: UnboundedReceiver<api::Call>,
    watches: Vec<api::Body>,
    stop: CancellationToken,
    task: JoinHandle<Result<(), Error>>,
}

impl Server {
    fn start(upstreams: &[SocketAddr]) -> Self {
        let listen = vec![SocketAddr::new(LOOPBACK, 0)];
        let sockets = Sockets::bind(&listen).unwrap();
        let (address, file) = (sockets.addresses()[0], resolv_conf(upstreams));
        let settings = Settings {
            listen,
            domain: "cluster.local".into(),
            service_ips: vec![],
            clients: vec![],
            resolv_conf: file.path().into(),
            extras: Default::default(),
        };
        let ((client, calls), stop) = (api::start(), CancellationToken::new());
        let task = tokio::spawn(run(sockets, settings, client, stop.clone()));
        Self { address, resolv_conf: file, calls, watches: vec![], stop, task }
    }

    async fn synced(mut self) -> Self {
        while self.watches.len() < 2 {
            match timeout(PATIENCE, self.calls.recv()).await.unwrap().unwrap() {
                call if call.line.contains("watch=true") => self.watches.push(call.watch()),
                call if call.line.contains("/services") => call.list(&sample::services(), ""),
                call => call.list(&sample::slices(), ""),
            }
        }
        self
    }

    async fn ask(&self, query: &Message) -> Message {
        Message::from_vec(&over_udp(self.address, &query.to_vec().unwrap()).await).unwrap()
    }

    async fn pipeline(&self, questions: &[&str]) -> TcpStream {
        let frames: Vec<_> = questions.iter().map(|q| wire::frame(&query(q).to_vec().unwrap()).unwrap()).collect();
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(&frames.concat()).await.unwrap();
        stream.shutdown().await.unwrap();
        stream
    }
}

async fn over_udp(server: SocketAddr, packet: &[u8]) -> Vec<u8> {
    let socket = UdpSocket::bind((LOOPBACK, 0)).await.unwrap();
    socket.send_to(packet, server).await.unwrap();
    let mut reply = Vec::with_capacity(8192);
    timeout(PATIENCE, socket.recv_buf(&mut reply)).await.unwrap().unwrap();
    reply
}

async fn next_reply(stream: &mut TcpStream) -> Message {
    let mut packet = vec![0; timeout(PATIENCE, stream.read_u16()).await.unwrap().unwrap().into()];
    stream.read_exact(&mut packet).await.unwrap();
    Message::from_vec(&packet).unwrap()
}

#[tokio::test]
async fn it_answers_once_synced_and_frees_its_port_when_stopped() {
    let server = Server::start(&[]);
    let web = query("wEb.Shop.svc.CLUSTER.local A");
    assert_eq!(server.ask(&web).await.response_code, ResponseCode::ServFail);

    let server = server.synced().await;
    let reply = server.ask(&web).await;
    assert_eq!((reply.id, reply.authoritative, reply.recursion_available), (web.id, true, true));
    assert_eq!(reply.queries[0].name.to_ascii(), "wEb.Shop.svc.CLUSTER.local.");
    assert_eq!(data(&reply.answers), "10.43.0.5");
    assert!(reply.answers[0].name.eq_case(&web.queries[0].name));
    assert_eq!(server.ask(&query("example.test A")).await.response_code, ResponseCode::ServFail);

    assert!(matches!(Sockets::bind(&[server.address]), Err(Error::Bind { .. })));
    server.stop.cancel();
    server.task.await.unwrap().unwrap();
    Sockets::bind(&[server.address]).unwrap();
}

#[test]
fn it_needs_a_specific_address() {
    assert!(matches!(Sockets::bind(&[]), Err(Error::NoListenAddress)));
    assert!(matches!(Sockets::bind(&["[::]:0".parse().unwrap()]), Err(Error::WildcardAddress { .. })));
}

#[tokio::test]
async fn outside_names_and_external_names_share_the_upstream_and_its_cache() {
    let upstream = Upstream::answering("192.0.2.1");
    let server = Server::start(&[upstream.address]).synced().await;
    let chased = server.ask(&query("outside.shop.svc.cluster.local A")).await;
    assert_eq!(data(&chased.answers), "example.test., 192.0.2.1");
    let direct = server.ask(&query("ExAmPlE.test A")).await;
    assert_eq!((direct.answers[0].name.to_ascii().as_str(), direct.authoritative), ("ExAmPlE.test.", false));
    assert_eq!(upstream.heard().len(), 1);
}

#[tokio::test]
async fn a_large_answer_is_truncated_over_udp_and_whole_over_tcp() {
    let server = Server::start(&[]).synced().await;
    let mut wide = query("wide.shop.svc.cluster.local A");
    for (offered, limit) in [(None, 512), (Some(800), 800), (Some(4096), 1232)] {
        wide.edns = offered.map(|size| wire::edns(false).set_max_payload(size).clone());
        let packet = over_udp(server.address, &wide.to_vec().unwrap()).await;
        let reply = Message::from_vec(&packet).unwrap();
        assert!((limit - 64..=limit).contains(&packet.len()), "{} bytes for {offered:?}", packet.len());
        assert_eq!((reply.truncation, reply.edns.is_some()), (true, offered.is_some()));
    }
    let reply = next_reply(&mut server.pipeline(&["wide.shop.svc.cluster.local A"]).await).await;
    assert_eq!((reply.truncation, reply.answers.len()), (false, 100));
}

#[tokio::test]
async fn a_pipelined_query_does_not_wait_for_the_one_before_it() {
    let upstream = Upstream::answering("192.0.2.1");
    let server = Server::start(&[upstream.address]).synced().await;
    let mut stream = server.pipeline(&["example.test A", "web.shop.svc.cluster.local A"]).await;
    assert_eq!(data(&next_reply(&mut stream).await.answers), "10.43.0.5");
    assert_eq!(data(&next_reply(&mut stream).await.answers), "192.0.2.1");
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
}

/// A resolver that passes every query to `target` with a new id and no options, and counts them.
async fn relay(socket: UdpSocket, target: SocketAddr, count: Arc<AtomicUsize>) {
    let (socket, mut tasks, mut buffer) = (Arc::new(socket), JoinSet::new(), [0; 512]);
    while count.load(Ordering::Relaxed) < 100 {
        let (length, peer) = socket.recv_from(&mut buffer).await.unwrap();
        count.fetch_add(1, Ordering::Relaxed);
        let received = Message::from_vec(&buffer[..length]).unwrap();
        let mut passed = Message::query();
        passed.queries = received.queries.clone();
        let socket = socket.clone();
        tasks.spawn(async move {
            let mut reply = over_udp(target, &passed.to_vec().unwrap()).await;
            reply[..2].copy_from_slice(&received.id.to_be_bytes());
            socket.send_to(&reply, peer).await.unwrap();
        });
    }
}

#[tokio::test]
async fn a_loop_through_the_hosts_resolver_ends_and_is_reported_once() {
    let mut log = Log::capture();
    let server = Server::start(&[]);
    let (socket, relayed) = (UdpSocket::bind((LOOPBACK, 0)).await.unwrap(), Arc::new(AtomicUsize::new(0)));
    rewrite(&server.resolv_conf, &[server.address, socket.local_addr().unwrap()]);
    let relay = tokio::spawn(relay(socket, server.address, relayed.clone()));

    for question in ["a.test A", "b.test A", "c.test A"] {
        assert_eq!(server.ask(&query(question)).await.response_code, ResponseCode::ServFail);
    }
    // One for each question, and the probe. Had any run into the deadline, it would have been sent three times.
    assert_eq!(relayed.load(Ordering::Relaxed), 4);
    assert_eq!(log.count("DNS forwarding loop"), 1);
    relay.abort();
}
