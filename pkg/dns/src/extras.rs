//! Hosts and stub domains of the user's, which come before the upstreams.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use hickory_proto::rr::{Name, RData, RecordType, rdata::PTR};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    forward::{Forwarded, Forwarder, Question},
    lock,
    wire::Answer,
    zone::{parse_name, record},
};

const REREAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default, Serialize, Deserialize)]
pub struct Extras {
    pub hosts: BTreeMap<String, BTreeSet<IpAddr>>,
    pub stubs: BTreeMap<String, Vec<SocketAddr>>,
}

#[derive(Default)]
struct Loaded {
    records: HashMap<Name, Vec<RData>>,
    /// The longest domain comes first.
    stubs: Vec<(Name, Forwarder)>,
}

/// A file's inode and time of change.
type Stamp = Option<(u64, i64, i64)>;

/// Answers every name that is not the cluster's.
pub struct Outside {
    upstreams: Forwarder,
    file: PathBuf,
    /// With the time at which the file was last looked at.
    current: Mutex<(Option<Instant>, Stamp, Arc<Loaded>)>,
}

impl Outside {
    pub fn new(upstreams: Forwarder, file: PathBuf) -> Self {
        Self { upstreams, file, current: Mutex::default() }
    }

    fn load(&self) -> Loaded {
        let extras: Extras =
            std::fs::read(&self.file).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let mut loaded = Loaded::default();
        for (name, addresses) in
            extras.hosts.iter().filter_map(|(name, addresses)| Some((parse_name(name)?, addresses)))
        {
            for &address in addresses {
                loaded.records.entry(name.clone()).or_default().push(address.into());
                loaded.records.entry(address.into()).or_default().push(RData::PTR(PTR(name.clone())));
            }
        }
        let stubs = extras
            .stubs
            .into_iter()
            .filter_map(|(domain, servers)| Some((parse_name(&domain)?, self.upstreams.to(servers))));
        loaded.stubs = stubs.collect();
        loaded.stubs.sort_by_key(|(domain, _)| std::cmp::Reverse(domain.num_labels()));
        loaded
    }

    fn current(&self) -> Arc<Loaded> {
        let (looked, stamp, loaded) = &mut *lock(&self.current);
        if looked.is_none_or(|at| at.elapsed() >= REREAD_INTERVAL) {
            *looked = Some(Instant::now());
            let found = self.file.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
            if std::mem::replace(stamp, found) != found {
                *loaded = self.load().into();
            }
        }
        loaded.clone()
    }

    pub fn ask(&self, question: Question, client: IpAddr) -> Forwarded {
        let loaded = self.current();
        if let Some(all) = loaded.records.get(&question.name) {
            let asked = all.iter().filter(|data| [RecordType::ANY, data.record_type()].contains(&question.kind));
            let records = asked.map(|data| record(&question.name, data.clone())).collect();
            return Forwarded::Now(Answer { authoritative: true, records, ..Answer::default() });
        }
        let stub = loaded.stubs.iter().find(|(domain, _)| domain.zone_of(&question.name));
        stub.map_or(&self.upstreams, |(_, forwarder)| forwarder).ask(question, client)
    }
}
