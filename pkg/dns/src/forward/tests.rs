use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering},
};

use futures::future::join_all;
use tempfile::NamedTempFile;

use super::*;
use crate::{
    testing::{
        LOOPBACK, data,
        upstream::{self, Upstream, reply, resolv_conf, rewrite},
    },
    wire::Transport,
};

fn start(upstreams: &[SocketAddr]) -> (Forwarder, NamedTempFile) {
    let file = resolv_conf(upstreams);
    (Forwarder::new(file.path().into(), OwnAddresses { listen: vec![], service_ips: vec![] }), file)
}

fn question(label: &str) -> Question {
    let name = Name::from_ascii(format!("{label}.test.")).unwrap();
    Question { name, kind: RecordType::A, dnssec_ok: false, checking_disabled: false }
}

async fn outcome(forwarded: Forwarded) -> String {
    let (when, answer) = match forwarded {
        Forwarded::Now(answer) => ("now", answer),
        Forwarded::Later(answer) => ("later", answer.await),
    };
    let failed = answer.code != ResponseCode::NoError;
    format!("{when} {}", if failed { format!("{:?}", answer.code) } else { data(&answer.records) })
}

async fn ask(forwarder: &Forwarder, label: &str) -> String {
    outcome(forwarder.ask(question(label), LOOPBACK)).await
}

#[tokio::test]
async fn a_question_is_forwarded_once_however_many_ask() {
    let upstream = Upstream::answering("192.0.2.1");
    let (forwarder, _file) = start(&[upstream.address]);
    assert_eq!(join_all([ask(&forwarder, "a"), ask(&forwarder, "a")]).await, ["later 192.0.2.1"; 2]);
    assert_eq!(ask(&forwarder, "a").await, "now 192.0.2.1");
    assert_eq!(upstream.heard().iter().filter(|(_, query)| query.queries[0].name == question("a").name).count(), 1);
}

#[tokio::test]
async fn a_shared_lookup_outlives_the_client_that_began_it() {
    let upstream = Upstream::answering("192.0.2.1");
    let (forwarder, _file) = start(&[upstream.address]);
    let mut first = Box::pin(ask(&forwarder, "a"));
    assert!(futures::poll!(&mut first).is_pending());
    let second = forwarder.ask(question("a"), LOOPBACK);
    drop(first);
    assert_eq!(outcome(second).await, "later 192.0.2.1");
}

#[tokio::test]
async fn ids_and_ports_vary() {
    let upstream = Upstream::answering("192.0.2.1");
    let (forwarder, _file) = start(&[upstream.address]);
    for index in 0..32 {
        ask(&forwarder, &index.to_string()).await;
    }
    let heard = upstream.heard();
    let steps = |of: fn(&(SocketAddr, hickory_proto::op::Message)) -> u16| {
        heard.windows(2).map(|pair| of(&pair[1]).wrapping_sub(of(&pair[0]))).collect::<HashSet<_>>().len()
    };
    assert!(steps(|(peer, _)| peer.port()) > 16);
    assert!(steps(|(_, query)| query.id) > 16);
}

#[tokio::test]
async fn replies_to_something_else_are_ignored() {
    let upstream = Upstream::start(|query, _| {
        let mut wrong = vec![reply(query, &["192.0.2.66"]); 5];
        wrong[0].metadata.id ^= 1;
        wrong[1].queries[0].name = question("other").name;
        wrong[2].queries[0].query_type = RecordType::MX;
        wrong[3].queries.clear();
        wrong[4].metadata.message_type = query.message_type;
        [wrong, vec![reply(query, &["192.0.2.1"])]].concat()
    });
    assert_eq!(ask(&start(&[upstream.address]).0, "a").await, "later 192.0.2.1");
}

#[tokio::test]
async fn a_truncated_reply_is_fetched_over_tcp() {
    let upstream = Upstream::start(|query, transport| match transport {
        Transport::Udp => vec![reply(query, &[]).truncate()],
        Transport::Tcp => vec![reply(query, &["192.0.2.1"])],
    });
    assert_eq!(ask(&start(&[upstream.address]).0, "a").await, "later 192.0.2.1");
}

#[tokio::test]
async fn an_upstream_without_edns_is_asked_without_it() {
    let upstream = Upstream::start(|query, _| match query.edns {
        Some(_) => vec![hickory_proto::op::Message::error_msg(query.id, query.op_code, ResponseCode::FormErr)],
        None => vec![reply(query, &["192.0.2.1"])],
    });
    assert_eq!(ask(&start(&[upstream.address]).0, "a").await, "later 192.0.2.1");
}

#[tokio::test]
async fn a_lost_packet_is_sent_again() {
    let lost = AtomicBool::new(false);
    let upstream =
        Upstream::start(
            move |query, _| {
                if lost.swap(true, Ordering::Relaxed) { vec![reply(query, &["192.0.2.1"])] } else { vec![] }
            },
        );
    assert_eq!(ask(&start(&[upstream.address]).0, "a").await, "later 192.0.2.1");
}

#[tokio::test]
async fn failing_upstreams_are_passed_over_and_a_silent_one_is_then_avoided() {
    let silent = Upstream::silent();
    let refusing = Upstream::start(|query, _| vec![upstream::failure(query, ResponseCode::Refused)]);
    let good = Upstream::answering("192.0.2.1");
    let (forwarder, _file) = start(&[silent.address, refusing.address, good.address]);
    assert_eq!(ask(&forwarder, "a").await, "later 192.0.2.1");
    assert_eq!(ask(&forwarder, "b").await, "later 192.0.2.1");
    assert_eq!([&silent, &refusing, &good].map(|upstream| upstream.heard().len()), [1, 2, 2]);
}

#[tokio::test]
async fn a_closed_port_fails_without_waiting_for_a_timeout() {
    // Connected elsewhere, the socket keeps its port from other tests, while the kernel refuses our packets.
    let closed = std::net::UdpSocket::bind((LOOPBACK, 0)).unwrap();
    closed.connect(closed.local_addr().unwrap()).unwrap();
    let question = question("a");
    let outcome =
        tokio::time::timeout(Duration::from_secs(30), exchange::exchange(closed.local_addr().unwrap(), &question));
    assert_eq!(outcome.await.unwrap().err().unwrap().kind(), io::ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn a_denial_is_final() {
    let denying = Upstream::start(|query, _| vec![upstream::failure(query, ResponseCode::NXDomain)]);
    let other = Upstream::answering("192.0.2.1");
    assert_eq!(ask(&start(&[denying.address, other.address]).0, "a").await, "later NXDomain");
}

#[tokio::test]
async fn the_file_is_followed_from_offline_through_two_networks() {
    let (home, office) = (Upstream::answering("192.0.2.1"), Upstream::answering("192.0.2.2"));
    let (forwarder, file) = start(&[]);
    assert_eq!(ask(&forwarder, "a").await, "now ServFail");
    rewrite(&file, &[home.address]);
    assert_eq!(ask(&forwarder, "a").await, "later 192.0.2.1");

    rewrite(&file, &[office.address]);
    tokio::time::pause();
    tokio::time::advance(REREAD_INTERVAL).await;
    tokio::time::resume();
    assert_eq!(ask(&forwarder, "a").await, "later 192.0.2.2");
}

#[tokio::test(start_paused = true)]
async fn a_silent_upstream_ties_up_a_bounded_number_of_queries_until_the_deadline() {
    let silent = Upstream::silent();
    let (forwarder, _file) = start(&[silent.address]);
    let begin = |index: usize| forwarder.ask(question(&index.to_string()), LOOPBACK);
    let lookups: Vec<_> = (0..MAX_LOOKUPS).map(begin).collect();
    assert_eq!(ask(&forwarder, "new").await, "now ServFail");
    let mut waiters: Vec<_> = (MAX_LOOKUPS..MAX_WAITING).map(|_| begin(0)).collect();
    assert_eq!(ask(&forwarder, "0").await, "now ServFail");

    assert_eq!(outcome(waiters.pop().unwrap()).await, "later ServFail");
    drop((lookups, waiters));
    assert_eq!(forwarder.lookups.available_permits(), MAX_LOOKUPS);
    assert_eq!(forwarder.waiting.available_permits(), MAX_WAITING);
}
