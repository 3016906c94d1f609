//! A server's start sequence.

use std::sync::Arc;

use coracle_agent::Node;
use coracle_config::ServerSettings;
use coracle_host::files;
use coracle_join::Links;
use coracle_join::protocol::Shared;
use coracle_pki::{OffsetDateTime, Role};
use coracle_server::{ApiState, ControlPlane, Desk, Egress, Front, Identities, Listener};
use coracle_workflow::{Cause, skip, step};
use tokio::sync::watch;

use crate::encryption::Keeper;
use crate::features::Features;
use crate::local_node::{self, LocalNode};
use crate::parts::Parts;
use crate::renewal::Renewer;
use crate::vault::Vault;
use crate::{bootstrap, children, commands, datastore, node_name, node_start, nodes, preflight, remote_api};

/// Whatever is started goes into `parts` at once, so that it is stopped after a failure or a cancellation too.
pub async fn start(settings: &ServerSettings, parts: &mut Parts) -> Result<(), Cause> {
    let (layout, control_plane, now) = (&settings.layout, &settings.control_plane, OffsetDateTime::now_utc());

    // These two steps write nothing.
    let checked = step("checking this machine", preflight::check(settings, &mut parts.data_dir)).await?;
    let bind = async { Listener::bind(control_plane.bind_address, control_plane.port) };
    let listener = step("opening the HTTPS listener", bind).await?;

    // These two write only to a datastore that is new, or that the token has opened.
    let store = step("checking the datastore", datastore::open(settings, &checked, parts)).await?;
    let secrets = step("loading the bootstrap data", bootstrap::ensure(settings, &store, now)).await?;

    let authorities = Arc::new(secrets.authorities(&layout.tls())?.issuing_for(settings.certificate_lifetime));
    let (identities, local) = step("issuing certificates", async {
        let local = LocalNode::ensure(settings, &checked, &authorities, now)?;
        Ok::<_, Cause>((
            Identities::ensure(settings, &authorities, checked.names(settings, local.as_ref()), now)?,
            local,
        ))
    })
    .await?;
    let (controller, server_ca) =
        (coracle_api::connect(&identities.controller.login).await?, authorities.get(Role::Server).pem());
    let renewer = Renewer {
        settings: settings.clone(),
        authorities: authorities.clone(),
        names: checked.names(settings, local.as_ref()),
        local: local.clone(),
        etcd: store.managed().cloned(),
    };
    parts.front.spawn_endless("renewing certificates", renewer.run());
    let vault = Vault {
        datastore: store.clone(),
        secrets: secrets.clone(),
        layout: layout.clone(),
        snapshots: settings.snapshots.clone(),
    };
    let (servers, vault) = (watch::Sender::default(), Box::new(vault));
    let desk = Desk::new(authorities.clone(), Shared::of(settings), controller.clone(), vault, servers.subscribe());
    let (hub, feed) = (desk.hub(), desk.feed.clone());
    let front =
        Front::new(&checked.tls, &authorities, &identities, coracle_server::api_server_address(settings), desk)?;
    parts.front.spawn_endless("the HTTPS listener", listener.run(front.clone()));

    let (storage, source) =
        step("starting the storage endpoint", async { store.serve(settings, &mut parts.storage) }).await?;
    commands::publish_access(layout, &source)?;
    let name = format!("{}@{}", node_name::of_server(settings)?, checked.advertised);
    let admin = coracle_api::connect(&identities.admin.login).await?;
    if let Some(wanted) = &settings.encryption {
        let keeper = step(
            "loading the Secrets' keys",
            Keeper::prepare(settings, wanted, (store.clone(), secrets), name.clone(), admin.clone()),
        )
        .await?;
        parts.front.spawn_endless("keeping the Secrets' keys", keeper.run(source.clone()));
    } else {
        files::ensure_absent(&layout.encryption_settings())?;
    }
    parts.front.spawn_endless("taking snapshots", coracle_backup::keep_taking(settings.snapshots.clone(), source));
    let children = children::ensure(settings, &checked, parts).await?;
    let node = local.as_ref().map(|local| local.node(settings, &checked, &children));
    let components = ControlPlane {
        settings,
        identities: &identities,
        storage: &storage,
        programs: &children.programs,
        supervisor: &children.supervisor,
    };
    let dial = if let Some(node) = &node { Some(node.tunnel_dial().await?) } else { None };

    // The runtime needs no API server, and the controllers no node, so each pair starts side by side.
    let filter =
        if let Some(node) = &node { Some(step("preparing the pod network", node.prepare()).await?) } else { None };
    let api = async {
        let tasks = &mut parts.front;
        if !control_plane.runs_api_server {
            skip("starting the API server", "this server uses the others'");
            let others =
                remote_api::start(settings, store.clone(), (server_ca, &identities.controller), servers.clone(), tasks);
            return step("reaching an API server", others).await.map(|()| None);
        }
        let own = async {
            let (all_nodes, mirror) = coracle_api::mirror_nodes(controller.clone());
            let local = node.as_ref().map(|node| node.name.to_string()).zip(dial.clone());
            let metrics = coracle_metrics::dial(admin.clone(), all_nodes.clone(), authorities.get(Role::FrontProxy))?;
            let egress = Egress {
                built_in: (coracle_metrics::ADDRESS.into(), metrics),
                hub,
                nodes: all_nodes.clone(),
                controller: controller.clone(),
                local,
                pods_are_in_node_ranges: settings.network.pod_network.is_built_in(),
            };
            tasks.spawn_endless("reaching the nodes", egress.bind(settings)?);
            let api_server = components.start_api_server(checked.advertised.ip()).await?;
            front.set_api(ApiState::Ready);
            tasks.spawn_endless("watching the nodes", mirror);
            if !checked.advertised.ip().is_loopback() {
                let keeper = coracle_server::keep_api_endpoints(
                    controller.clone(),
                    checked.advertised,
                    storage.election,
                    servers.clone(),
                );
                tasks.spawn_endless("publishing the API's address", keeper);
            }
            if store.managed().is_some() {
                tasks.spawn("announcing the API", remote_api::announce(store.clone(), checked.advertised));
            }
            nodes::start(settings, &controller, all_nodes.clone(), store.managed().map(|etcd| etcd.root()), tasks)
                .await?;
            let helm = children.programs.path("helm");
            Features { settings, admin, nodes: all_nodes, feed: feed.clone(), helm, server_ca, name }.start(tasks);
            Ok::<_, Cause>(Some(api_server))
        };
        step("starting the API server", own).await
    };
    let (api_server, runtime) =
        tokio::try_join!(api, on_node(&node, "starting the container runtime", Node::start_runtime))?;
    if let Some((images, arrivals)) = runtime.flatten() {
        parts.front.spawn("watching for image archives", images.follow(arrivals));
    }

    let controllers = step("starting the controller manager and the scheduler", components.start_controllers());
    let joining = on_node(&node, "starting the node", async |node: &Node<'_>| {
        local_node::claim_name(node, &controller).await?;
        let is_member = store.managed().is_some() && settings.etcd.runs_member;
        let roles =
            local_node::keep_roles(controller.clone(), node.name.clone(), control_plane.runs_api_server, is_member);
        parts.front.spawn_endless("publishing the node", roles);
        let tunnels = dial.map(|dial| node_start::tunnels(node, dial)).transpose()?;
        let links = Links::new(
            server_ca,
            &node.credentials.kubelet.login.holder,
            tunnels,
            Some(checked.advertised.to_string()),
        )?;
        parts.front.spawn_endless("keeping tunnels to the servers", links.run(servers.subscribe()));
        let feed = control_plane.runs_api_server.then_some(feed);
        node_start::start(node, filter.expect("a node was prepared"), feed, local_node::PATIENCE, &mut parts.front)
            .await
    });
    let (controllers, _) = tokio::try_join!(controllers, joining)?;
    if let Some(api_server) = api_server {
        parts
            .front
            .spawn_endless("watching the API server", components.restart_guard(api_server, controllers, front).await?);
    }
    step("waiting until pods can be created", preflight::wait_until_usable(settings, &controller)).await?;
    Ok(files::ensure_absent(&layout.reset_mark())?)
}

/// A step that only a server with a node has.
async fn on_node<'a, 'n, T, E: Into<Cause>>(
    node: &'a Option<Node<'n>>,
    name: &'static str,
    work: impl AsyncFnOnce(&'a Node<'n>) -> Result<T, E>,
) -> Result<Option<T>, coracle_workflow::StepError> {
    match node {
        Some(node) => step(name, work(node)).await.map(Some),
        None => Ok(None),
    }
}
