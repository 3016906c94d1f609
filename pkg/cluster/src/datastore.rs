//! Opens the datastore, and serves it to the API server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use coracle_backup::Source;
use coracle_config::{Layout, ServerSettings};
use coracle_endpoint::UnixEndpoint;
use coracle_etcd::{Home, Managed, Member, Target};
use coracle_host::files;
use coracle_server::{LeaderElection, Storage};
use coracle_store::{Dsn, Options, PutOutcome, Store, TlsFiles};
use coracle_workflow::{Cause, skip};
use tokio::sync::Mutex;
use tracing::info;

use crate::parts::{Parts, StorageTasks};
use crate::preflight::Checked;

/// How long a request of our own waits for etcd to have a quorum again.
const ELECTION: Duration = Duration::from_secs(10);

pub enum Choice {
    Sql(Dsn),
    External(Target),
    Managed,
}

impl Choice {
    pub fn plan(settings: &ServerSettings) -> Result<Self, Cause> {
        let (layout, etcd) = (&settings.layout, &settings.etcd);
        let Some(given) = &settings.datastore else {
            // A member stays one without the flags that made it.
            let is_managed = etcd.creates_cluster || etcd.join.is_some() || Home(layout.etcd()).is_in_use();
            return Ok(if is_managed { Self::Managed } else { Self::Sql(Dsn::sqlite(layout.database())) });
        };
        let tls =
            TlsFiles { ca: given.ca.clone(), cert: given.cert.clone(), key: given.key.clone(), skip_verify: false };
        Ok(match Target::parse(given.endpoint.expose(), tls.ca.clone(), tls.cert.clone(), tls.key.clone())? {
            Some(target) => Self::External(target),
            None => Self::Sql(Dsn::parse(given.endpoint.expose(), &tls)?),
        })
    }
}

/// Where kube-apiserver keeps its keys, with a slash at both ends.
pub fn api_prefix(settings: &ServerSettings) -> String {
    format!("/{}/", settings.control_plane.api_server.get("etcd-prefix").unwrap_or("registry").trim_matches('/'))
}

/// The cluster's part of an etcd that others may use too.
pub fn own_prefixes(settings: &ServerSettings) -> Vec<String> {
    vec!["/coracle/".to_owned(), api_prefix(settings)]
}

/// Clones share it.
#[derive(Clone)]
pub enum Datastore {
    Own { store: Store, election: LeaderElection },
    Etcd(Arc<Etcd>),
}

pub struct Etcd {
    pub target: Target,
    /// With whether it has a leader.
    pub managed: Option<(Managed, Arc<AtomicBool>)>,
    /// The one that answered last.
    member: Mutex<Option<Member>>,
}

impl Etcd {
    pub async fn connect(target: Target, managed: Option<(Managed, Arc<AtomicBool>)>) -> Result<Datastore, Cause> {
        let member = Some(target.connect(Options::default().connect_timeout).await?).into();
        Ok(Datastore::Etcd(Arc::new(Self { target, managed, member })))
    }

    /// A member is kept only after a success, so the next request after a failure looks for another.
    pub async fn ask<T, F>(&self, request: impl FnOnce(Member) -> F) -> Result<T, Cause>
    where
        F: Future<Output = Result<T, coracle_etcd::Error>>,
    {
        let mut kept = self.member.lock().await;
        let member = if let Some(member) = kept.take() { member } else { self.target.connect(ELECTION).await? };
        let answer = request(member.clone()).await?;
        *kept = Some(member);
        Ok(answer)
    }
}

/// Opening an existing datastore changes nothing in it.
pub async fn open(settings: &ServerSettings, checked: &Checked, parts: &mut Parts) -> Result<Datastore, Cause> {
    let layout = &settings.layout;
    parts.occupy(layout, &layout.server())?;
    crate::renewal::drop_requested_keys(layout)?;
    let dsn = match &checked.datastore {
        Choice::Sql(dsn) => dsn,
        Choice::External(target) => return Etcd::connect(target.clone(), None).await,
        Choice::Managed => return Box::pin(crate::managed::ensure(settings, checked, parts)).await,
    };
    let election = match dsn.file() {
        // Only one server can use a file, so there is nobody to elect.
        Some(path) => {
            if !path.exists() {
                crate::bootstrap::check_is_new(layout)?;
            }
            path.parent().map(|dir| files::ensure_dir(dir, 0o700)).transpose()?;
            LeaderElection::Off
        }
        None => {
            info!("using {dsn}");
            LeaderElection::On
        }
    };
    Ok(Datastore::Own { store: parts.store.insert(Store::open(dsn, Options::default()).await?).clone(), election })
}

impl Datastore {
    /// The value and the revision of its last change.
    pub async fn get(&self, key: &[u8]) -> Result<Option<(Vec<u8>, i64)>, Cause> {
        match self {
            Self::Own { store, .. } => Ok(store.get(key).await?.map(|kv| (kv.value.into(), kv.mod_revision))),
            Self::Etcd(etcd) => etcd.ask(|member| async move { member.get(key).await }).await,
        }
    }

    /// Whether `value` was stored, which it is if the key was last changed at `revision`. Zero expects no such key.
    pub async fn put_if(&self, key: &[u8], revision: i64, value: Vec<u8>) -> Result<bool, Cause> {
        match self {
            Self::Own { store, .. } => Ok(store.put_if(key, revision, value.into()).await? == PutOutcome::Stored),
            Self::Etcd(etcd) => etcd.ask(|member| async move { member.put_if(key, revision, value).await }).await,
        }
    }

    /// Stores what `plan` makes of the key's value, unless that is `None` or the same. It plans again after a race.
    pub async fn update(
        &self,
        key: &[u8],
        plan: impl Fn(Option<&[u8]>) -> Result<Option<Vec<u8>>, Cause>,
    ) -> Result<(), Cause> {
        loop {
            let (found, revision) = self.get(key).await?.unzip();
            let Some(wanted) = plan(found.as_deref())?.filter(|wanted| Some(wanted) != found.as_ref()) else {
                return Ok(());
            };
            if self.put_if(key, revision.unwrap_or(0), wanted).await? {
                return Ok(());
            }
        }
    }

    pub fn managed(&self) -> Option<&Managed> {
        let Self::Etcd(etcd) = self else { return None };
        etcd.managed.as_ref().map(|(managed, _)| managed)
    }

    /// Then no other server can use it.
    pub fn is_a_file(&self) -> bool {
        matches!(self, Self::Own { election: LeaderElection::Off, .. })
    }

    pub fn is_well(&self) -> bool {
        match self {
            Self::Own { store, .. } => !store.is_cut_off(),
            Self::Etcd(etcd) => etcd.managed.as_ref().is_none_or(|(_, is_well)| is_well.load(Ordering::Relaxed)),
        }
    }

    /// Gives what the API server needs, and where snapshots come from.
    pub fn serve(
        &self,
        settings: &ServerSettings,
        StorageTasks { tasks, stop }: &mut StorageTasks,
    ) -> Result<(Storage, Source), Cause> {
        let everything = vec![String::new()];
        let (own, api, prefixes, election) = match self {
            Self::Etcd(etcd) => {
                skip(
                    "serving the datastore",
                    "the API server talks to etcd directly, so no storage endpoint is started",
                );
                let (api, prefixes) = match self.managed() {
                    Some(managed) => (managed.api_server(), everything),
                    None => (etcd.target.clone(), own_prefixes(settings)),
                };
                (etcd.target.clone(), api, prefixes, LeaderElection::On)
            }
            Self::Own { store, election } => {
                let (endpoint, target) = bind_endpoint(&settings.layout)?;
                tasks.spawn("the storage endpoint", endpoint.serve(store.clone(), stop.clone()));
                let (store, stop) = (store.clone(), stop.clone());
                tasks.spawn("the datastore", async move { store.run(stop).await });
                (target.clone(), target, everything, *election)
            }
        };
        let Target { endpoints, ca, identity } = api;
        let storage =
            Storage { url: endpoints.join(","), ca, identity, election, is_compacted_for_it: self.managed().is_some() };
        Ok((storage, Source { target: own, prefixes }))
    }
}

pub fn bind_endpoint(layout: &Layout) -> Result<(UnixEndpoint, Target), Cause> {
    let endpoint = UnixEndpoint::bind(&layout.datastore_socket())?;
    let target = Target { endpoints: vec![endpoint.url()], ca: None, identity: None };
    Ok((endpoint, target))
}
