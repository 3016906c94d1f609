//! A server's share of the built-in parts: each is either run, or withdrawn to leave the field to a replacement.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::PathBuf;

use coracle_addons::helm::{self, Helm};
use coracle_addons::manifests::Folder;
use coracle_api::{Client, Controller, Kind, Nodes, Pass};
use coracle_config::{Part, ServerSettings};
use coracle_feed::Feed;
use coracle_ingress::{HTTP_PORT, HTTPS_PORT};
use coracle_policy::{BuiltIn, Protocol};
use coracle_workflow::Cause;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::json;
use tracing::warn;

use crate::parts::Tasks;

const RUNTIME_CLASS: Kind = Kind::new("node.k8s.io/v1", "RuntimeClass", "runtimeclasses");

pub struct Features<'a> {
    pub settings: &'a ServerSettings,
    /// An add-on can be anything, so no narrower role would do.
    pub admin: Client,
    pub nodes: Nodes,
    pub feed: Feed,
    pub helm: PathBuf,
    pub server_ca: &'a str,
    /// It tells this server from the others.
    pub name: String,
}

/// The pods in `kube-system` that a NetworkPolicy written for k3s expects.
fn plan_built_in(settings: &ServerSettings) -> Vec<BuiltIn> {
    let dns = BuiltIn {
        labels: vec![("k8s-app", "kube-dns")],
        ports: vec![("dns", Protocol::Udp, 53, coracle_dns::PORT), ("dns-tcp", Protocol::Tcp, 53, coracle_dns::PORT)],
        addresses: settings.network.dns.clone(),
        calls: false,
    };
    let ingress = BuiltIn {
        labels: vec![("app.kubernetes.io/name", "traefik")],
        ports: vec![("web", Protocol::Tcp, HTTP_PORT, HTTP_PORT), ("websecure", Protocol::Tcp, HTTPS_PORT, HTTPS_PORT)],
        addresses: Vec::new(),
        calls: true,
    };
    let running =
        [(Part::Dns, dns), (Part::Ingress, ingress)].into_iter().filter(|(part, _)| settings.features.runs(*part));
    running.map(|(_, built_in)| built_in).collect()
}

/// Gives each runtime that a node has found a RuntimeClass, once. It holds the names that it has seen to.
struct RuntimeClasses(BTreeSet<String>);

impl Pass for RuntimeClasses {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let found = controller.nodes().await.into_values().filter_map(|node| coracle_agent::RUNTIMES.read(&node));
        for name in &BTreeSet::from_iter(found.flatten().filter(|name| coracle_agent::is_known_runtime(name))) - &self.0
        {
            RUNTIME_CLASS.create(&controller.client, "", &name, json!({ "handler": name })).await?;
            self.0.insert(name);
        }
        Ok(())
    }
}

async fn withdraw(part: Part, client: &Client, feed: &Feed) -> Result<(), Cause> {
    match part {
        Part::Ingress => coracle_ingress::withdraw(client, feed).await,
        Part::LoadBalancer => coracle_servicelb::withdraw(client, feed).await,
        Part::Volumes => coracle_volumes::withdraw(client, feed).await,
        Part::Metrics => coracle_metrics::withdraw(client).await,
        Part::Helm => helm::withdraw(client).await,
        // The nodes see to the first two, and pods may still name a RuntimeClass.
        Part::Dns | Part::NetworkPolicy | Part::Runtimes => Ok(()),
    }
}

impl Features<'_> {
    /// `None` if it does not run.
    fn task(&self, part: Part) -> Option<BoxFuture<'static, Infallible>> {
        let (settings, feed, admin) = (self.settings, self.feed.clone(), self.admin.clone());
        let (controller, is_own_network) =
            (Controller::new(admin.clone(), self.nodes.clone()), settings.network.pod_network.is_built_in());
        Some(match part {
            _ if !settings.features.runs(part) => return None,
            Part::Dns => coracle_dns::publish_extras(controller, feed).boxed(),
            Part::Ingress => coracle_ingress::publish(controller, feed, is_own_network).boxed(),
            Part::LoadBalancer => coracle_servicelb::assign(controller, feed).boxed(),
            Part::Volumes => {
                coracle_volumes::provision(controller, feed, settings.features.storage_path.clone()).boxed()
            }
            Part::Runtimes => controller.run("the RuntimeClasses", RuntimeClasses(BTreeSet::new())).boxed(),
            Part::NetworkPolicy if !is_own_network => return None,
            Part::NetworkPolicy => coracle_policy::publish(controller, feed, plan_built_in(settings)).boxed(),
            Part::Metrics if !coracle_server::has_egress(settings) => {
                warn!(
                    "there are no metrics with an egress selector of your own or a very long data dir; install metrics-server"
                );
                return None;
            }
            Part::Metrics => Box::pin(async move {
                coracle_api::persist("the metrics API", || coracle_metrics::register(&admin)).await;
                std::future::pending().await
            }),
            Part::Helm => {
                let (api_server, server_ca) = (coracle_server::api_server_address(settings), self.server_ca.to_owned());
                let helm = Helm { program: self.helm.clone(), home: settings.layout.helm(), api_server, server_ca };
                helm::install_charts(controller, helm, self.name.clone()).boxed()
            }
        })
    }

    /// None of them holds up the start, and each tries again after a failure.
    pub fn start(&self, tasks: &mut Tasks) {
        let mut idle = Vec::new();
        for part in Part::ALL {
            match self.task(part) {
                Some(task) => tasks.spawn_endless("running a built-in part", task),
                None => idle.push(part),
            }
        }
        let (admin, feed, nodes) = (self.admin.clone(), self.feed.clone(), self.nodes.clone());
        let folder =
            Folder { path: self.settings.layout.manifests(), disabled: self.settings.features.disabled_addons.clone() };
        tasks.spawn_endless("deploying the add-ons", async move {
            // First, since a replacement may be among the add-ons.
            for part in idle {
                coracle_api::persist("a disabled part", || withdraw(part, &admin, &feed)).await;
            }
            folder.deploy(admin, nodes).await
        });
    }
}
