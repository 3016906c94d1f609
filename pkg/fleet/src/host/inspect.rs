//! How a host is, and whether a bare one is fit.

use std::net::{IpAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use coracle_admin::doctor::{self, Finding, Verdict};
use coracle_admin::upgrade::{self, fetch};
use coracle_bundle::Release;
use coracle_config::{Environment, Given};
use coracle_etcd::Home;
use coracle_host::command;
use coracle_service::{Init, Instance, Role};
use coracle_workflow::Cause;

use super::holdings::Holdings;
use super::service;
use crate::protocol::Report;

const QUORUM_READ: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Inspector {
    /// The binary's inode and time of change, and what it was found to be then.
    program: Option<((u64, i64), Release, String)>,
}

impl Inspector {
    async fn identify(&mut self, held: &Holdings) -> Result<(Release, String), Cause> {
        // After an uninstall there is no file, and this process is all that is left.
        let Ok(stamp) = held.program.metadata().map(|file| (file.ino(), file.ctime())) else {
            return Ok((Release::own(), String::new()));
        };
        let (_, release, digest) = match self.program.take().filter(|(known, ..)| *known == stamp) {
            Some(known) => self.program.insert(known),
            None => self.program.insert((
                stamp,
                fetch::release_of(&held.program).await?,
                upgrade::digest_of(&held.program).unwrap_or_default(),
            )),
        };
        Ok((*release, digest.clone()))
    }

    pub async fn report(&mut self, held: &Holdings) -> Result<Report, Cause> {
        let (layout, home) = (&held.layout, Home(held.layout.etcd()));
        let (is_upgrading, instance) = (upgrade::is_under_way(layout), Instance::find(layout).await);
        let (release, digest) = self.identify(held).await?;
        let is_seeded = home.is_in_use() || layout.bootstrapped_mark().exists();
        let read = tokio::time::timeout(QUORUM_READ, coracle_cluster::commands::members_if_in_sync(layout));
        Ok(Report {
            record: held.record.clone(),
            is_occupied: is_seeded
                || instance.is_some()
                || held.service.is_some()
                || layout.agent().join("node-password").exists(),
            release: instance.as_ref().map_or(release, |found| found.release),
            digest,
            files: held.digests()?,
            is_running: instance.is_some() || !service::processes(held).is_empty(),
            is_ready: instance.as_ref().is_some_and(|found| found.is_ready),
            is_upgrading,
            lacks_init: !Init::detect().is_some_and(|init| init.is_running()),
            last_words: service::last_words(held),
            is_seeded,
            member: home.load_record()?.filter(|record| record.is_member).map(|record| record.name),
            member_with_data: home.load_record()?.filter(|_| home.has_data()).map(|record| record.name),
            is_in_sync: instance.is_some() && home.has_data() && matches!(read.await, Ok(Ok(_))),
        })
    }
}

/// Gives the warnings.
pub async fn preflight(is_server: bool, settings: &str, ip: Option<IpAddr>) -> Result<Vec<String>, Cause> {
    let file = tempfile::NamedTempFile::new_in("/run")?;
    std::fs::write(&file, settings)?;
    let role = if is_server { Role::Server } else { Role::Agent };
    let mut findings =
        doctor::examine(Some(role), &Given::of_file(file.path()), &Environment::load().without_variables()).await;
    // The installer gets one, if the host has a way to.
    let has_tool = ["nft", "iptables"].iter().any(|tool| command::find(tool).is_some());
    findings
        .iter_mut()
        .filter(|finding| finding.check == "firewall" && finding.verdict == Verdict::Failure && !has_tool)
        .for_each(|finding| finding.verdict = Verdict::Warning);
    let with = |verdict| {
        let show = |Finding { detail, fix, .. }: &Finding| format!("{detail}; {}", fix.as_deref().unwrap_or_default());
        Vec::from_iter(findings.iter().filter(|finding| finding.verdict == verdict).map(show))
    };
    let mut failures = with(Verdict::Failure);
    let foreign = ip.filter(|&ip| UdpSocket::bind((ip, 0)).is_err());
    failures.extend(
        foreign.map(|ip| format!("it does not have the address {ip}; give one that it has as `internal_address`")),
    );
    if failures.is_empty() { Ok(with(Verdict::Warning)) } else { Err(failures.join("\n").into()) }
}
