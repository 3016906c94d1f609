//! What the tests share: a sample cluster, a stand-in API server, upstreams on loopback, and the log.

pub mod api;
pub mod sample;
pub mod upstream;

use std::{
    io::{Read, Seek},
    net::{IpAddr, Ipv4Addr},
    path::Path,
    sync::{Arc, Mutex},
};

use hickory_proto::{
    op::{Message, Query},
    rr::{Name, Record},
};

use crate::{forward::Forwarder, resolv_conf::OwnAddresses, responder::Responder, zone::Zone};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Reads `example.test A`.
pub fn query(question: &str) -> Message {
    let (name, kind) = question.split_once(' ').unwrap();
    let mut message = Message::query();
    message.metadata.recursion_desired = true;
    message.add_query(Query::query(Name::from_ascii(format!("{name}.")).unwrap(), kind.parse().unwrap()));
    message
}

/// The records' data, in their order, with the sample cluster's domain shortened to `~`.
pub fn data(records: &[Record]) -> String {
    let data: Vec<_> = records.iter().map(|record| record.data.to_string()).collect();
    data.join(", ").replace(".svc.cluster.local.", "~")
}

/// Serves the sample cluster to 10.42.0.0/16.
pub fn responder(resolv_conf: &Path) -> Responder {
    let forwarder = Forwarder::new(resolv_conf.into(), OwnAddresses { listen: vec![], service_ips: vec![] });
    let zone = Zone::new("cluster.local", &[]).unwrap();
    Responder::new(
        zone,
        Arc::new(Mutex::new(sample::cluster())),
        crate::extras::Outside::new(forwarder, Default::default()),
        vec!["10.42.0.0/16".parse().unwrap()],
    )
}

/// Collects this thread's log while it lives.
pub struct Log {
    file: tempfile::NamedTempFile,
    _guards: (tracing::Dispatch, tracing::subscriber::DefaultGuard),
}

impl Log {
    pub fn capture() -> Self {
        // With only one subscriber alive, tracing lets whichever thread logs first disable a call site for all.
        let second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(file.reopen().unwrap())).finish();
        Self { file, _guards: (second, tracing::subscriber::set_default(subscriber)) }
    }

    pub fn count(&mut self, text: &str) -> usize {
        let mut log = String::new();
        self.file.rewind().unwrap();
        self.file.read_to_string(&mut log).unwrap();
        log.matches(text).count()
    }
}
