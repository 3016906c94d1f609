//! Opens the datastore, and serves it to the API server.

use coracle_config::{Layout, ServerSettings};
use coracle_endpoint::UnixEndpoint;
use coracle_etcd::{Member, Target};
use coracle_host::files;
use coracle_server::{LeaderElection, Storage};
use coracle_store::{Dsn, Options, PutOutcome, Store, TlsFiles};
use coracle_workflow::Cause;
use tracing::info;

use crate::parts::{Parts, StorageTasks};

pub enum Choice {
    Sql(Dsn),
    Etcd(Target),
}

impl Choice {
    pub fn plan(settings: &ServerSettings) -> Result<Self, Cause> {
        let Some(given) = &settings.datastore else { return Ok(Self::Sql(Dsn::sqlite(settings.layout.database()))) };
        let (text, tls) = (
            given.endpoint.expose(),
            TlsFiles { ca: given.ca.clone(), cert: given.cert.clone(), key: given.key.clone(), skip_verify: false },
        );
        Ok(match Target::parse(text, tls.ca.clone(), tls.cert.clone(), tls.key.clone())? {
            Some(target) => Self::Etcd(target),
            None => Self::Sql(Dsn::parse(text, &tls)?),
        })
    }
}

pub enum Datastore {
    Own { store: Store, election: LeaderElection },
    External { member: Box<Member>, target: Target },
}

/// Opening an existing datastore changes nothing in it.
pub async fn open(choice: &Choice, layout: &Layout, parts: &mut Parts) -> Result<Datastore, Cause> {
    parts.data_dir.ensure(layout)?;
    let options = Options::default();
    let dsn = match choice {
        Choice::Sql(dsn) => dsn,
        Choice::Etcd(target) => {
            return Ok(Datastore::External {
                member: target.connect(options.connect_timeout).await?.into(),
                target: target.clone(),
            });
        }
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
    Ok(Datastore::Own { store: parts.store.insert(Store::open(dsn, options).await?).clone(), election })
}

impl Datastore {
    /// The value and the revision of its last change.
    pub async fn get(&self, key: &[u8]) -> Result<Option<(Vec<u8>, i64)>, Cause> {
        Ok(match self {
            Self::Own { store, .. } => store.get(key).await?.map(|kv| (kv.value.into(), kv.mod_revision)),
            Self::External { member, .. } => member.get(key).await?,
        })
    }

    /// Stores `value` if the key was last changed at `revision`. Zero expects that it does not exist.
    pub async fn put_if(&self, key: &[u8], revision: i64, value: Vec<u8>) -> Result<PutOutcome, Cause> {
        Ok(match self {
            Self::Own { store, .. } => store.put_if(key, revision, value.into()).await?,
            Self::External { member, .. } => match member.put_if(key, revision, value).await? {
                true => PutOutcome::Stored,
                false => PutOutcome::Conflict,
            },
        })
    }

    pub fn serve(self, layout: &Layout, StorageTasks { tasks, stop }: &mut StorageTasks) -> Result<Storage, Cause> {
        match self {
            Self::External { target: Target { endpoints, ca, identity }, .. } => {
                let url = endpoints.join(",");
                info!(endpoints = url, "the API server talks to etcd directly, so no storage endpoint is started");
                Ok(Storage { url, ca, identity, election: LeaderElection::On })
            }
            Self::Own { store, election } => {
                let endpoint = UnixEndpoint::bind(&layout.datastore_socket())?;
                let storage = Storage { url: endpoint.url(), ca: None, identity: None, election };
                tasks.spawn("the storage endpoint", endpoint.serve(store.clone(), stop.clone()));
                let stop = stop.clone();
                tasks.spawn("the datastore", async move { store.run(stop).await });
                Ok(storage)
            }
        }
    }
}
