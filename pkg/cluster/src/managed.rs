//! Brings up the etcd that servers run themselves: as a new cluster, from this server's SQLite, or by joining.
//!
//! etcd needs the CAs before it starts, yet they live in it. So its folder holds a copy of the sealed bootstrap data.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use coracle_config::{ServerAddress, ServerSettings};
use coracle_etcd::{CLIENT_PORT, Home, Managed, Record};
use coracle_host::files::{self, Access};
use coracle_join::protocol::{self, ServerGrant, ServerRequest, Shared};
use coracle_join::{Remote, persist};
use coracle_pki::{ClusterSecrets, ClusterToken, OffsetDateTime};
use coracle_tunnel::Balancer;
use coracle_workflow::{Cause, keep_history_in, skip, step};

use crate::datastore::{Datastore, Etcd, api_prefix};
use crate::parts::Parts;
use crate::preflight::Checked;
use crate::{Error, bootstrap, children, node_name, rebuild};

const COMPACTION_INTERVAL: Duration = Duration::from_secs(300);

pub fn save_bootstrap_copy(home: &Home, sealed: &[u8]) -> Result<(), Cause> {
    files::ensure_dir(&home.0, 0o700)?;
    Ok(files::ensure_file(&home.companion("bootstrap"), sealed, Access::PRIVATE)?)
}

pub async fn ensure(settings: &ServerSettings, checked: &Checked, parts: &mut Parts) -> Result<Datastore, Cause> {
    let (layout, home) = (&settings.layout, Home(settings.layout.etcd()));
    // kube-apiserver may not compact, so what the user asks of it holds for us.
    let interval =
        settings.control_plane.api_server.get("etcd-compaction-interval").map(coracle_config::duration).transpose();
    let interval = interval.map_err(|rule| format!("etcd-compaction-interval cannot be read; {rule}"))?;
    let found = home.load_record()?;
    let is_settled = match settings.etcd.runs_member {
        true => found.as_ref().is_some_and(|record| record.is_member) || home.has_data(),
        false if home.has_data() => return Err(Error::StillMember(home.0).into()),
        false => found.is_some() && layout.bootstrapped_mark().exists(),
    };
    match &settings.etcd.join {
        _ if is_settled => {}
        Some(_) if layout.database().exists() => return Err(Error::HasOwnCluster(layout.database()).into()),
        Some(server) => step("asking to join", ask_to_join(settings, server, &home, found)).await?,
        None if layout.database().exists() => {
            step("moving from SQLite to etcd", rebuild::migrate(settings, checked, parts)).await?
        }
        None if found.is_none() => create(settings, &home)?,
        None => {}
    }
    let record = home.load_record()?.ok_or_else(|| Error::LostDatastore(layout.bootstrapped_mark()))?;
    let secrets = load_secrets(settings, &home, &record)?;
    keep_history_in(layout.history());
    rebuild::retire_sqlite(layout)?;

    let managed = step("issuing etcd's certificates", async {
        let authorities = secrets.authorities(&layout.tls())?.issuing_for(settings.certificate_lifetime);
        bootstrap::ensure_files(&secrets, layout)?;
        let managed = Managed::new(home, layout.tls().join("etcd"), checked.etcd_address());
        managed.ensure_certificates(&authorities)?;
        Ok::<_, Cause>(managed)
    })
    .await?;
    let is_well = Arc::new(AtomicBool::new(true));
    if settings.etcd.runs_member {
        let children = children::ensure(settings, checked, parts).await?;
        managed.bootstrap(record, &settings.etcd, &api_prefix(settings), children.tools()).await?;
        parts
            .front
            .spawn("keeping etcd", managed.clone().keep(interval.unwrap_or(COMPACTION_INTERVAL), is_well.clone()));
    } else {
        skip("starting etcd", "this server uses the others' members");
        let relay = managed.clone().relay(Balancer::bind(CLIENT_PORT).await?, record.peers, is_well.clone());
        parts.storage.spawn_until_stopped("relaying to etcd", relay);
    }
    Etcd::connect(managed.root(), Some((managed, is_well))).await
}

/// The record comes last, so that a folder with one has all the rest.
fn settle(
    settings: &ServerSettings,
    home: &Home,
    token: &ClusterToken,
    sealed: &[u8],
    record: &Record,
) -> Result<(), Cause> {
    let secrets = bootstrap::unseal(sealed, token, settings)?;
    bootstrap::save_token(settings, token, &secrets.authorities(&settings.layout.tls())?)?;
    save_bootstrap_copy(home, sealed)?;
    Ok(home.save_record(record)?)
}

fn create(settings: &ServerSettings, home: &Home) -> Result<(), Cause> {
    bootstrap::check_is_new(&settings.layout)?;
    let token = bootstrap::load_token(settings)?.map_or_else(ClusterToken::generate, Ok)?;
    let secrets = ClusterSecrets::adopt_or_generate(&settings.layout.tls(), OffsetDateTime::now_utc())?;
    settle(
        settings,
        home,
        &token,
        &coracle_pki::seal(&secrets, &token)?,
        &Record::new(&node_name::of_server(settings)?)?,
    )
}

async fn ask_to_join(
    settings: &ServerSettings,
    server: &ServerAddress,
    home: &Home,
    earlier: Option<Record>,
) -> Result<(), Cause> {
    let token = bootstrap::load_token(settings)?.ok_or(Error::NoServerToken)?;
    let (address, joining) = (server.to_string(), token.for_joining());
    let claim = settings.node.as_ref().map(|node| node_name::ensure_claim(node, &settings.layout)).transpose()?;
    let request = ServerRequest { token: joining.expose().to_owned(), claim, settings: Shared::of(settings) };
    let ask = || async {
        Remote::verify(&address, Some(&joining), None).await?.post("join the cluster", protocol::SERVER, &request).await
    };
    let ServerGrant { bootstrap, etcd } = persist(ask).await?;
    let mut record = if let Some(earlier) = earlier { earlier } else { Record::new(&node_name::of_server(settings)?)? };
    record.peers = etcd;
    settle(settings, home, &token, bootstrap.as_bytes(), &record)
}

fn load_secrets(settings: &ServerSettings, home: &Home, record: &Record) -> Result<ClusterSecrets, Cause> {
    let tls = settings.layout.tls();
    let token = bootstrap::load_token(settings)?.ok_or_else(|| Error::NoToken(settings.layout.token()))?;
    match bootstrap::unseal(&files::load(&home.companion("bootstrap"))?.unwrap_or_default(), &token, settings) {
        // The token may have been changed on another server. The datastore's own copy decides that.
        Err(_) if (record.is_member || !record.peers.is_empty()) && ClusterSecrets::are_on_disk(&tls) => {
            Ok(ClusterSecrets::adopt_or_generate(&tls, OffsetDateTime::now_utc())?)
        }
        outcome => outcome,
    }
}
