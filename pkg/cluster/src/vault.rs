//! What the listener's desk may learn from the datastore.

use coracle_config::{Layout, SnapshotSettings};
use coracle_pki::ClusterSecrets;
use coracle_workflow::Cause;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::datastore::Datastore;
use crate::{bootstrap, metrics, status};

pub struct Vault {
    pub datastore: Datastore,
    pub secrets: ClusterSecrets,
    pub layout: Layout,
    pub snapshots: SnapshotSettings,
}

impl coracle_server::Vault for Vault {
    fn sealed_bootstrap(&self) -> BoxFuture<'_, Result<Vec<u8>, Cause>> {
        async { Ok(self.datastore.get(bootstrap::KEY).await?.ok_or("the bootstrap data is gone")?.0) }.boxed()
    }

    fn agent_password(&self) -> BoxFuture<'_, Result<String, Cause>> {
        bootstrap::load_agent_password(&self.datastore, &self.secrets).boxed()
    }

    fn etcd_members(&self) -> BoxFuture<'_, Result<Option<Vec<String>>, Cause>> {
        match &self.datastore {
            Datastore::Etcd(etcd) if etcd.managed.is_some() => {
                etcd.ask(|member| async move { member.client_urls().await.map(Some) }).boxed()
            }
            _ => async { Ok(None) }.boxed(),
        }
    }

    fn metrics(&self) -> BoxFuture<'_, Result<String, Cause>> {
        async { Ok(metrics::render(&status::load(&self.layout, &self.snapshots).await?)) }.boxed()
    }

    fn is_well(&self) -> bool {
        self.datastore.is_well()
    }
}
