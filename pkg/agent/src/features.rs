//! The node's share of the built-in parts. Each does nothing until a server gives it work.

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use coracle_config::{Layout, RUN_DIR};
use coracle_feed::{Inbox, Reporter};
use coracle_host::files::{self, At};
use coracle_network::{BridgeFilter, Firewall, POLICY_TABLE};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::{Error, Node, dns, runtimes};

/// Holds the link by which containerd finds the policy's gate.
pub fn own_plugin_dir() -> PathBuf {
    Path::new(RUN_DIR).join("cni")
}

pub fn gate_socket() -> PathBuf {
    Layout::private_run_dir().join("policy.sock")
}

/// Each has a name, and runs until it is dropped.
type Task = (&'static str, BoxFuture<'static, Infallible>);

impl Node<'_> {
    /// Call it before the kubelet starts, whose first pod needs the gate.
    pub async fn feature_tasks(&self, inbox: &Inbox, filter: BridgeFilter) -> Result<Vec<Task>, Error> {
        let reporter =
            Reporter::new(coracle_api::connect(&self.credentials.kubelet.login).await?, self.name.to_string());
        let ingress = coracle_ingress::Keeper {
            node: self.name.to_string(),
            supervisor: self.supervisor.clone(),
            records: Layout::lasting_processes(),
            private: Layout::private_run_dir(),
        };
        let found = runtimes::detect().into_iter().filter(|_| self.node.runtime.external.is_none());
        let (found, mut announcer) = (Vec::from_iter(found.map(|(name, _)| name.to_owned())), reporter.clone());
        let announce = async move {
            announcer.report(&runtimes::RUNTIMES, Some(found).filter(|found| !found.is_empty())).await;
            std::future::pending().await
        };
        let mut tasks = vec![
            ("announcing the runtimes", announce.boxed()),
            ("keeping the DNS settings", coracle_dns::keep_extras(inbox.clone(), dns::extras_file()).boxed()),
            ("checking ports", coracle_servicelb::check_ports(inbox.clone(), reporter.clone()).boxed()),
            (
                "keeping volumes",
                coracle_volumes::keep_folders(inbox.clone(), reporter.clone(), self.layout.storage()).boxed(),
            ),
            ("keeping the ingress", ingress.run(inbox.clone(), reporter).boxed()),
        ];
        if self.has_gate() {
            tasks.push(("enforcing NetworkPolicy", self.enforcer(filter).await?.bind(inbox.clone())?.boxed()));
        } else {
            coracle_network::remove_policy_table().await?;
            // Pods that start from now on take addresses without passing the gate.
            files::ensure_absent(&coracle_policy::Enforcer::record_beside(&gate_socket()))?;
        }
        Ok(tasks)
    }

    /// Another pod network brings its own enforcer.
    pub(crate) fn has_gate(&self) -> bool {
        self.shared.enforces_policy && self.network.pod_network.is_built_in()
    }

    async fn enforcer(&self, filter: BridgeFilter) -> Result<coracle_policy::Enforcer, Error> {
        // The first stays true when the program's file is replaced or removed. The user's runtime outlives this process.
        let running = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
        let program =
            if self.node.runtime.external.is_some() { running.read_link().at("read", &running)? } else { running };
        files::ensure_link(&own_plugin_dir().join(coracle_policy::PLUGIN), &program)?;
        let nft = match (&self.machine.firewall, filter) {
            (_, BridgeFilter::Unavailable) => Err("this node's kernel lacks br_netfilter; install that module"),
            (Firewall::Iptables, _) => Err("this node lacks nftables 1.0.1 on Linux 5.13 or later; install them"),
            (Firewall::Nftables { nft }, _) => Ok(nft.clone()),
        };
        Ok(coracle_policy::Enforcer {
            client: coracle_api::connect(&self.credentials.kube_proxy.login).await?,
            nft,
            socket: gate_socket(),
            table: POLICY_TABLE,
            bridge: coracle_network::BRIDGE,
            caller: coracle_ingress::USER,
        })
    }
}
