//! Answers names outside the cluster through the servers in a resolv.conf.

mod cache;
mod echo;
mod exchange;
mod upstreams;

use std::{
    fs::File,
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures::future::BoxFuture;
use hickory_proto::{
    op::ResponseCode,
    rr::{Name, RecordType},
};
use tokio::{
    sync::{OnceCell, OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tracing::info;

use self::{cache::Cache, echo::Echoes, upstreams::Upstreams};
use crate::{
    lock,
    resolv_conf::{OwnAddresses, plan_upstreams},
    wire::Answer,
};

/// Distinct questions with the upstreams at once. At three sockets each, they and the TCP clients stay within the usual
/// limit of 1024 open files.
const MAX_LOOKUPS: usize = 192;
/// Queries that wait for those lookups.
const MAX_WAITING: usize = 1024;
/// Under the five seconds that the C library waits, so that the client hears of the failure.
const DEADLINE: Duration = Duration::from_secs(4);
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RESOLV_CONF: u64 = 64 * 1024;

/// Everything that an upstream's reply depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// In lower case.
    pub name: Name,
    pub kind: RecordType,
    pub dnssec_ok: bool,
    pub checking_disabled: bool,
}

pub enum Forwarded {
    Now(Answer),
    Later(BoxFuture<'static, Answer>),
}

pub struct Forwarder {
    /// A stub domain's has none, and keeps its first generation.
    resolv_conf: Option<PathBuf>,
    own: OwnAddresses,
    /// With the time at which the file was last read.
    current: Mutex<Option<(Instant, Arc<Generation>)>>,
    lookups: Arc<Semaphore>,
    waiting: Arc<Semaphore>,
}

/// One list of upstreams and all that was learnt from it. A new list starts afresh, since it may be another network.
struct Generation {
    upstreams: Upstreams,
    cache: Mutex<Cache>,
    lookups: Mutex<Vec<Weak<Lookup>>>,
    echoes: Echoes,
}

/// A question that is with the upstreams, shared by all who ask it meanwhile. This is what bounds a loop.
struct Lookup {
    question: Question,
    deadline: Instant,
    answer: OnceCell<Answer>,
    _permit: OwnedSemaphorePermit,
}

impl Forwarder {
    pub fn new(resolv_conf: PathBuf, own: OwnAddresses) -> Self {
        Self {
            resolv_conf: Some(resolv_conf),
            own,
            current: Mutex::default(),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            waiting: Arc::new(Semaphore::new(MAX_WAITING)),
        }
    }

    /// One for other servers, within the same bounds as this one.
    pub fn to(&self, mut servers: Vec<SocketAddr>) -> Self {
        servers.retain(|server| !self.own.has(server));
        Self {
            resolv_conf: None,
            own: self.own.clone(),
            current: Some((Instant::now(), Generation::new(servers).into())).into(),
            lookups: self.lookups.clone(),
            waiting: self.waiting.clone(),
        }
    }

    /// Fails at once when there is no upstream or no capacity. Dropping a later answer harms no other query.
    pub fn ask(&self, question: Question, client: IpAddr) -> Forwarded {
        let generation = self.generation();
        if generation.upstreams.addresses.is_empty() || generation.echoes.catch_probe(&question.name, client) {
            return Forwarded::Now(failure());
        }
        if let Some(answer) = lock(&generation.cache).get(&question, Instant::now()) {
            return Forwarded::Now(answer);
        }
        let Ok(permit) = self.waiting.clone().try_acquire_owned() else { return Forwarded::Now(failure()) };
        let Some((lookup, repeated)) = generation.join(question, &self.lookups) else {
            return Forwarded::Now(failure());
        };
        Forwarded::Later(Box::pin(async move {
            let _permit = permit;
            let echo = generation.echoes.prove(&lookup.question, client, &generation.upstreams.addresses);
            tokio::select! {
                biased;
                () = echo, if repeated => failure(),
                answer = lookup.answer.get_or_init(|| generation.fetch(&lookup)) => answer.clone(),
            }
        }))
    }

    fn generation(&self) -> Arc<Generation> {
        let mut current = lock(&self.current);
        // Without upstreams, look every time: the file may have been caught half written.
        if let Some((read, generation)) = &*current
            && (self.resolv_conf.is_none()
                || (read.elapsed() < REREAD_INTERVAL && !generation.upstreams.addresses.is_empty()))
        {
            return generation.clone();
        }
        let file = self.resolv_conf.clone().unwrap_or_default();
        let text = load(&file);
        let interface = |name: &str| nix::net::if_::if_nametoindex(name).ok();
        let addresses = plan_upstreams(text.as_deref().unwrap_or_default(), &self.own, interface);
        let generation = match current.take() {
            Some((_, generation)) if generation.upstreams.addresses == addresses => generation,
            _ => {
                let file = file.display();
                if addresses.is_empty() {
                    let error = text.as_ref().err().map(tracing::field::display);
                    info!(%file, error, "cluster DNS has no upstream; outside names fail until the file names one");
                } else {
                    info!(%file, upstreams = ?addresses, "cluster DNS forwards outside names");
                }
                Arc::new(Generation::new(addresses))
            }
        };
        *current = Some((Instant::now(), generation.clone()));
        generation
    }
}

impl Generation {
    fn new(addresses: Vec<SocketAddr>) -> Self {
        Self {
            upstreams: Upstreams::new(addresses),
            cache: Mutex::default(),
            lookups: Mutex::default(),
            echoes: Echoes::default(),
        }
    }

    /// The lookup for a question, and whether its name and type were being asked already. `None` at capacity.
    fn join(&self, question: Question, capacity: &Arc<Semaphore>) -> Option<(Arc<Lookup>, bool)> {
        let mut lookups = lock(&self.lookups);
        lookups.retain(|lookup| lookup.strong_count() > 0);
        let mut repeated = false;
        for lookup in lookups.iter().filter_map(Weak::upgrade) {
            if lookup.question == question {
                return Some((lookup, true));
            }
            // An echo comes back with the upstream's flags, not ours.
            repeated |= lookup.question.kind == question.kind && lookup.question.name == question.name;
        }
        let _permit = capacity.clone().try_acquire_owned().ok()?;
        let lookup =
            Arc::new(Lookup { question, deadline: Instant::now() + DEADLINE, answer: OnceCell::new(), _permit });
        lookups.push(Arc::downgrade(&lookup));
        Some((lookup, repeated))
    }

    async fn fetch(&self, lookup: &Lookup) -> Answer {
        // Boxed, so that the queries which only wait do not each carry room for it.
        match timeout_at(lookup.deadline, Box::pin(self.upstreams.ask(&lookup.question))).await {
            Ok(Some(reply)) => lock(&self.cache).insert(&lookup.question, reply.packet, reply.message, Instant::now()),
            Ok(None) | Err(_) => failure(),
        }
    }
}

fn failure() -> Answer {
    Answer::failure(ResponseCode::ServFail)
}

/// Blocks, but on a small local file, and so costs less than a thread to read it would.
fn load(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_RESOLV_CONF).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests;
