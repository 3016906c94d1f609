//! The start sequence.

use coracle_config::ServerSettings;
use coracle_pki::OffsetDateTime;
use coracle_server::{ApiState, ControlPlane, Front, Identities, Listener};
use coracle_workflow::{Cause, StepError, step};

use crate::local_node::LocalNode;
use crate::parts::Parts;
use crate::{bootstrap, children, datastore, preflight};

/// Whatever is started goes into `parts` at once, so that it is stopped after a failure or a cancellation too.
pub async fn start(settings: &ServerSettings, parts: &mut Parts) -> Result<(), StepError> {
    let (layout, control_plane, now) = (&settings.layout, &settings.control_plane, OffsetDateTime::now_utc());

    // These two steps write nothing.
    let checked = step("checking this machine", preflight::check(settings, &mut parts.data_dir)).await?;
    let bind = async { Listener::bind(control_plane.bind_address, control_plane.port) };
    let listener = step("opening the HTTPS listener", bind).await?;

    // These two write only to a datastore that is new, or that the token has opened.
    let store = step("checking the datastore", datastore::open(&checked.datastore, layout, parts)).await?;
    let authorities = step("loading the bootstrap data", bootstrap::ensure(settings, &store, now)).await?;

    let (identities, local, front) = step("issuing certificates", async {
        let local = LocalNode::ensure(settings, &checked, &authorities, now)?;
        let identities = Identities::ensure(settings, &authorities, checked.names(settings, local.as_ref()), now)?;
        let front = Front::new(&checked.tls, &authorities, &identities, coracle_server::api_server_address(settings))?;
        parts.front.spawn_endless("the HTTPS listener", listener.run(front.clone()));
        Ok::<_, Cause>((identities, local, front))
    })
    .await?;

    let storage = step("starting the storage endpoint", async { store.serve(layout, &mut parts.storage) }).await?;
    let (programs, supervisor) =
        step("unpacking the programs", children::prepare(settings, &checked, &mut parts.supervisor)).await?;

    let components =
        ControlPlane { settings, identities: &identities, storage: &storage, programs: &programs, supervisor };
    let api_server = step("starting the API server", async {
        let api_server = components.start_api_server(checked.advertised.ip()).await?;
        front.set_api(ApiState::Ready);
        Ok::<_, Cause>((api_server, coracle_api::connect(&identities.controller.text).await?))
    });
    let controllers = |api_server| {
        step("starting the controller manager and the scheduler", async {
            components.restart_guard(api_server, components.start_controllers().await?, front.clone()).await
        })
    };

    let (controller, guard) = match local.as_ref().map(|local| local.node(settings, &checked, &programs, supervisor)) {
        None => {
            let (api_server, controller) = api_server.await?;
            (controller, controllers(api_server).await?)
        }
        Some(node) => {
            // The runtime needs no API server, and the controllers no node, so each pair starts side by side.
            let filter = step("preparing the pod network", node.prepare()).await?;
            let ((api_server, controller), (images, arrivals)) =
                tokio::try_join!(api_server, step("starting the container runtime", node.start_runtime()))?;
            parts.front.spawn("watching for image archives", images.follow(arrivals));
            let joining = step("starting the node", LocalNode::start(&node, filter, &controller, &mut parts.front));
            let (guard, ()) = tokio::try_join!(controllers(api_server), joining)?;
            (controller, guard)
        }
    };
    parts.front.spawn_endless("watching the API server", guard);
    if !checked.advertised.ip().is_loopback() {
        let keeper = coracle_server::keep_api_endpoints(controller.clone(), checked.advertised, storage.election);
        parts.front.spawn_endless("publishing the API's address", keeper);
    }
    step("waiting until pods can be created", preflight::wait_until_usable(settings, &controller)).await
}
