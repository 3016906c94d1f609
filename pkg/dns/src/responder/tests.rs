use std::collections::HashSet;

use hickory_proto::op::{Message, MessageType, OpCode};

use super::*;
use crate::{
    testing::{query, responder, upstream::resolv_conf},
    wire::{self, UDP_PAYLOAD},
};

fn respond(responder: &Responder, packet: &[u8], client: &str) -> Option<Vec<u8>> {
    match responder.respond(packet, client.parse().unwrap(), Transport::Udp) {
        Reply::Now(reply) => reply,
        Reply::Later(_) => panic!("there is no upstream to wait for"),
    }
}

fn ask(query: &Message, client: &str) -> Option<Message> {
    let file = resolv_conf(&[]);
    respond(&responder(file.path()), &query.to_vec().unwrap(), client).map(|reply| Message::from_vec(&reply).unwrap())
}

#[test]
fn outsiders_are_refused_in_no_more_bytes_than_they_sent() {
    for (client, code) in [
        ("10.42.3.4", ResponseCode::NoError),
        ("::ffff:10.42.3.4", ResponseCode::NoError),
        ("::1", ResponseCode::NoError),
        ("10.41.3.4", ResponseCode::Refused),
        ("2001:db8::1", ResponseCode::Refused),
    ] {
        assert_eq!(ask(&query("web.shop.svc.cluster.local A"), client).unwrap().response_code, code, "{client}");
    }
    let outside = query("example.test A");
    let reply = ask(&outside, "192.0.2.9").unwrap();
    assert_eq!(reply.response_code, ResponseCode::Refused);
    assert_eq!(reply.to_vec().unwrap().len(), outside.to_vec().unwrap().len());
}

#[test]
fn what_is_not_served_gets_the_fitting_code() {
    let code = |change: fn(&mut Message)| {
        let mut message = query("web.shop.svc.cluster.local A");
        change(&mut message);
        ask(&message, "::1").map(|reply| u16::from(reply.response_code))
    };
    assert_eq!(code(|m| m.metadata.message_type = MessageType::Response), None);
    assert_eq!(code(|m| m.metadata.op_code = OpCode::Update), Some(ResponseCode::NotImp.into()));
    assert_eq!(code(|m| m.queries.clear()), Some(ResponseCode::FormErr.into()));
    assert_eq!(code(|m| m.queries.push(m.queries[0].clone())), Some(ResponseCode::FormErr.into()));
    assert_eq!(code(|m| m.queries[0].query_type = RecordType::AXFR), Some(ResponseCode::Refused.into()));
    assert_eq!(code(|m| m.queries[0].query_class = "CH".parse().unwrap()), Some(ResponseCode::Refused.into()));
    assert_eq!(code(|m| m.edns = Some(wire::edns(false).set_version(1).clone())), Some(ResponseCode::BADVERS.into()));
}

#[test]
fn additional_records_are_dropped_before_an_answer_is_truncated() {
    let request = Request::parse(&query("example.test A").to_vec().unwrap(), Transport::Udp).unwrap();
    let records = crate::testing::upstream::reply(&query("example.test A"), &["192.0.2.1"; 20]).answers;
    let answer = Answer { records: records.clone(), additionals: records, ..Answer::default() };
    let reply = Message::from_vec(&request.render_reply(answer).unwrap()).unwrap();
    assert_eq!((reply.truncation, reply.answers.len(), reply.additionals.len()), (false, 20, 0));
}

#[test]
fn addresses_come_in_varying_order() {
    let first = |_| ask(&query("wide.shop.svc.cluster.local A"), "::1").unwrap().answers[0].data.to_string();
    assert!((0..10).map(first).collect::<HashSet<_>>().len() > 1);
}

#[test]
fn any_damaged_packet_gets_silence_or_a_well_formed_reply() {
    let file = resolv_conf(&[]);
    let responder = responder(file.path());
    let questions = ["_sql._tcp.db.shop.svc.cluster.local SRV", "1.0.42.10.in-addr.arpa PTR", "example.test A"];
    let mut random = fastrand::Rng::with_seed(53);
    let mut codes = HashSet::new();
    for _ in 0..20_000 {
        let mut message = query(random.choice(questions).unwrap());
        message.metadata.id = random.u16(..);
        message.edns = random.bool().then(|| wire::edns(true));
        let mut packet = message.to_vec().unwrap();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..packet.len());
            match random.u8(..8) {
                0 => packet.truncate(at + 1),
                1 => packet.insert(at, random.u8(..)),
                2 => drop(packet.splice(at..at, [0xc0, random.u8(..64)])),
                _ => packet[at] = random.u8(..),
            }
        }
        let reply = respond(&responder, &packet, "::1");
        assert_eq!(reply.is_some(), packet.len() >= 12 && packet[2] & 0x80 == 0, "{packet:02x?}");
        let Some(reply) = reply else { continue };
        assert!(reply.len() <= UDP_PAYLOAD.into() && reply[..2] == packet[..2], "{packet:02x?}");
        let reply = Message::from_vec(&reply).unwrap_or_else(|error| panic!("{error}: {packet:02x?}"));
        assert_eq!(reply.message_type, MessageType::Response);
        codes.insert(u16::from(reply.response_code));
    }
    assert_eq!(codes, HashSet::from([0, 1, 2, 3, 4, 5, 16]), "the packets should reach every outcome");
}
