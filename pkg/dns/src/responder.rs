//! Decides what happens to a packet: refuse it, answer from the zone or the cache, or wait for an upstream.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex},
};

use futures::future::BoxFuture;
use hickory_proto::{
    op::ResponseCode,
    rr::{Name, Record, RecordType},
};
use ipnet::IpNet;

use crate::{
    extras::Outside,
    forward::{Forwarded, Question},
    lock,
    wire::{Answer, Request, Transport, Unusable},
    zone::{Cluster, Resolution, Zone},
};

pub struct Responder {
    zone: Zone,
    cluster: Arc<Mutex<Cluster>>,
    outside: Outside,
    clients: Vec<IpNet>,
}

/// The packet to send back, if any.
pub enum Reply {
    Now(Option<Vec<u8>>),
    /// The forwarder bounds how many of these exist, and how long each takes.
    Later(BoxFuture<'static, Option<Vec<u8>>>),
}

impl Responder {
    pub fn new(zone: Zone, cluster: Arc<Mutex<Cluster>>, outside: Outside, clients: Vec<IpNet>) -> Self {
        Self { zone, cluster, outside, clients }
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        let client = client.to_canonical();
        client.is_loopback() || self.clients.iter().any(|network| network.contains(&client))
    }

    pub fn respond(&self, packet: &[u8], client: IpAddr, transport: Transport) -> Reply {
        let request = match Request::parse(packet, transport) {
            Ok(request) => request,
            Err(Unusable::Ignore) => return Reply::Now(None),
            Err(Unusable::Reject(reply)) => return Reply::Now(Some(reply)),
        };
        let refusal = if self.admits(client) { request.unsupported() } else { Some(ResponseCode::Refused) };
        if let Some(code) = refusal {
            return Reply::Now(request.render_reply(Answer::failure(code)));
        }
        let resolution = self.zone.resolve(&lock(&self.cluster), &request.question.name, request.question.query_type);
        match resolution {
            Resolution::Answer(answer) => Reply::Now(finish(&request, Vec::new(), answer)),
            Resolution::Outside { aliases, name } => self.forward(request, aliases, &name, client),
        }
    }

    fn forward(&self, request: Request, aliases: Vec<Record>, name: &Name, client: IpAddr) -> Reply {
        let question = Question {
            name: name.to_lowercase(),
            kind: request.question.query_type,
            dnssec_ok: request.dnssec_ok,
            checking_disabled: request.checking_disabled(),
        };
        match self.outside.ask(question, client) {
            Forwarded::Now(answer) => Reply::Now(finish(&request, aliases, answer)),
            Forwarded::Later(answer) => Reply::Later(Box::pin(async move { finish(&request, aliases, answer.await) })),
        }
    }
}

fn finish(request: &Request, aliases: Vec<Record>, mut answer: Answer) -> Option<Vec<u8>> {
    // Most clients take the first address, so a fixed order would send them all to one endpoint.
    for set in answer.records.chunk_by_mut(|a, b| a.record_type() == b.record_type() && a.name == b.name) {
        if matches!(set[0].record_type(), RecordType::A | RecordType::AAAA) {
            fastrand::shuffle(set);
        }
    }
    if !aliases.is_empty() {
        answer.authoritative = true;
        answer.authentic = false;
        answer.records.splice(..0, aliases);
    }
    request.render_reply(answer)
}

#[cfg(test)]
mod tests;
