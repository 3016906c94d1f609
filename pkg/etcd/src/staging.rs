//! An etcd that only we can reach, in a folder of its own: to fill a new member's data, or to read an old one's.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use coracle_config::Args;
use coracle_host::command;
use coracle_host::files::{self, At};
use coracle_pki::{Authority, OffsetDateTime, Role};
use coracle_workflow::Cause;

use crate::managed::{Certificates, LOOPBACK, PEER_PORT, url};
use crate::{Home, Member, Record, Tools, auth};

/// It must take whatever it is given, whatever the quota of the member that it becomes.
const QUOTA_BYTES: u64 = 8 << 30;

/// The supervisor must run nothing else, since it is stopped along with this.
pub struct Staging<'a> {
    home: Home,
    certificates: Certificates,
    tools: Tools<'a>,
}

fn copy_folder(from: &Path, to: &Path) -> Result<(), files::FileError> {
    files::ensure_dir(to, 0o700)?;
    for entry in files::list(from)? {
        let copy = to.join(entry.file_name().unwrap_or_default());
        if entry.is_dir() {
            copy_folder(&entry, &copy)?
        } else {
            _ = std::fs::copy(&entry, &copy).at("copy", &entry)?
        }
    }
    Ok(())
}

impl<'a> Staging<'a> {
    /// Empties `home`. Its certificates come from a CA of its own, so it needs none of the cluster's.
    pub fn new(home: Home, tools: Tools<'a>) -> Result<Self, Cause> {
        files::ensure_absent(&home.0)?;
        files::ensure_dir(&home.0, 0o700)?;
        let (certificates, ca) =
            (Certificates(home.0.join("tls")), Authority::throwaway(Role::EtcdClient, OffsetDateTime::now_utc())?);
        certificates.ensure([&ca, &ca], LOOPBACK)?;
        Ok(Self { home, certificates, tools })
    }

    async fn run(&self, args: &mut Args) -> Result<Member, Cause> {
        self.certificates.launch(args.set("quota-backend-bytes", QUOTA_BYTES), self.tools).await?;
        Ok(self.certificates.target(auth::ROOT).connect(Duration::from_secs(60)).await?)
    }

    /// Runs on a copy of a member's data, without the other members.
    pub async fn open_copy(&self, original: &Home, name: &str) -> Result<Member, Cause> {
        copy_folder(&original.data(), &self.home.data())?;
        self.run(self.certificates.plan_args(&self.home, name, LOOPBACK).set("force-new-cluster", true)).await
    }

    /// Runs as the only member of an empty cluster, at `revision` and with all earlier ones compacted.
    pub async fn create(&self, record: &Record, address: IpAddr, revision: i64) -> Result<Member, Cause> {
        // Only etcdutl can raise a revision, and it needs a file that etcd has made.
        let seed = Home(self.home.0.join("seed"));
        self.run(&mut self.certificates.plan_args(&seed, &record.name, address)).await?;
        self.tools.supervisor.stop().await;
        let mut args = Args::default();
        args.path("data-dir", self.home.data())
            .set("name", &record.name)
            .set("initial-advertise-peer-urls", url(address, PEER_PORT))
            .set("initial-cluster", format!("{}={}", record.name, url(address, PEER_PORT)))
            .set("initial-cluster-token", &record.name)
            .set("skip-hash-check", true)
            .set("bump-revision", revision)
            .set("mark-compacted", true);
        let words = [args.render(), vec![seed.data().join("member/snap/db").display().to_string()]].concat();
        command::run(&self.tools.bin.join("etcd-restore"), &words, "").await?;
        files::ensure_absent(&seed.0)?;
        self.run(&mut self.certificates.plan_args(&self.home, &record.name, address)).await
    }

    /// Stops it, and leaves the data in its folder.
    pub async fn finish(self) -> Result<Home, Cause> {
        self.tools.supervisor.stop().await;
        files::ensure_absent(&self.certificates.0)?;
        Ok(self.home)
    }
}
