//! Starts this server's member. Each step looks at what is there, so a start that was cut short can be run again.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_config::{Args, EtcdSettings};
use coracle_host::files::{self, Access};
use coracle_pki::{Authorities, Authority, CredentialFiles, OffsetDateTime, Profile, Role};
use coracle_supervisor::{Program, Supervisor};
use coracle_workflow::{Cause, Report, skip, step, wait_for};

use crate::membership::{self, JoinStep, plan_join};
use crate::{Error, Home, Record, Target, auth};

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
const METRICS_PORT: u16 = 2381;
pub(crate) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// Long enough for a large member to catch up, and for an abandoned learner to be cleared away first.
const PATIENCE: Duration = Duration::from_secs(900);

/// What runs etcd's programs.
#[derive(Clone, Copy)]
pub struct Tools<'a> {
    pub bin: &'a Path,
    pub supervisor: &'a Supervisor,
}

pub(crate) fn url(address: IpAddr, port: u16) -> String {
    format!("https://{}", SocketAddr::new(address, port))
}

/// The certificates in one folder. Peers and clients have separate CAs, so that no client can pose as a member.
#[derive(Clone)]
pub(crate) struct Certificates(pub PathBuf);

impl Certificates {
    pub fn ensure(&self, [clients, peers]: [&Authority; 2], address: IpAddr) -> Result<(), Error> {
        files::ensure_dir(&self.0, 0o700)?;
        for (name, authority) in [("server-ca.crt", clients), ("peer-ca.crt", peers)] {
            files::ensure_file(&self.0.join(name), authority.pem().as_bytes(), Access::PUBLIC)?;
        }
        for (authority, stem, profile) in [
            (clients, "serving", Profile::server("etcd", [address.to_string()])),
            (peers, "peer", Profile::peer("etcd-peer", [address.to_string()])),
            (clients, "client-root", Profile::client(auth::ROOT, None)),
            (clients, "client-kube-apiserver", Profile::client(auth::API_SERVER, None)),
        ] {
            authority.ensure_issued(&CredentialFiles::new(&self.0, stem), &profile, OffsetDateTime::now_utc())?;
        }
        Ok(())
    }

    pub fn target(&self, user: &str) -> Target {
        let CredentialFiles { cert, key } = CredentialFiles::new(&self.0, &format!("client-{user}"));
        Target {
            endpoints: vec![url(LOOPBACK, CLIENT_PORT)],
            ca: Some(self.0.join("server-ca.crt")),
            identity: Some((cert, key)),
        }
    }

    /// The flags of a member that makes a new cluster, and listens on loopback alone.
    pub fn plan_args(&self, home: &Home, name: &str, address: IpAddr) -> Args {
        let mut args = Args::default();
        for (prefix, stem, ca) in [("", "serving", "server-ca.crt"), ("peer-", "peer", "peer-ca.crt")] {
            let CredentialFiles { cert, key } = CredentialFiles::new(&self.0, stem);
            args.path(&format!("{prefix}cert-file"), cert)
                .path(&format!("{prefix}key-file"), key)
                .path(&format!("{prefix}trusted-ca-file"), self.0.join(ca))
                .set(&format!("{prefix}client-cert-auth"), true);
        }
        args.set("name", name)
            .path("data-dir", home.data())
            .set("listen-client-urls", url(LOOPBACK, CLIENT_PORT))
            .set("listen-peer-urls", url(LOOPBACK, PEER_PORT))
            .set("advertise-client-urls", url(address, CLIENT_PORT))
            .set("initial-advertise-peer-urls", url(address, PEER_PORT))
            .set("initial-cluster", format!("{name}={}", url(address, PEER_PORT)))
            // So that no two clusters have one ID.
            .set("initial-cluster-token", name)
            // Only members have certificates from that CA, and one with several links may call from any of them.
            .set("peer-skip-client-san-verification", true)
            .set("enable-grpc-gateway", false)
            .set("log-level", "warn");
        args
    }

    /// Returns once the member answers, for which it needs a leader.
    pub async fn launch(&self, args: &Args, tools: Tools<'_>) -> Result<(), Cause> {
        let root = self.target(auth::ROOT);
        let probe = async || {
            let member = root.reach(&root.endpoints[0]).await?;
            member
                .ask("get an answer, which needs most of the servers running,", member.client.clone().status())
                .await
                .map(drop)
        };
        let program = Program::ours("etcd", tools.bin.join("etcd"), args.render());
        tools.supervisor.start(program, || async { probe().await.map_err(|error| error.to_string()) }).await?;
        Ok(())
    }
}

/// This server's share of the etcd cluster.
#[derive(Clone)]
pub struct Managed {
    pub(crate) home: Home,
    certificates: Certificates,
    pub(crate) address: IpAddr,
}

fn text(error: Error) -> String {
    Report(&error).to_string()
}

impl Managed {
    pub fn new(home: Home, tls: PathBuf, address: IpAddr) -> Self {
        Self { home, certificates: Certificates(tls), address }
    }

    /// etcd and its Go clients read them at each handshake.
    pub fn ensure_certificates(&self, authorities: &Authorities) -> Result<(), Error> {
        self.certificates.ensure([Role::EtcdClient, Role::EtcdPeer].map(|role| authorities.get(role)), self.address)
    }

    /// For Coracle alone.
    pub fn root(&self) -> Target {
        self.certificates.target(auth::ROOT)
    }

    pub fn api_server(&self) -> Target {
        self.certificates.target(auth::API_SERVER)
    }

    /// Makes this server a voting member: of the cluster that `record` has peers in, or else of a new one.
    /// kube-apiserver gets the keys under `api_prefix`.
    pub async fn bootstrap(
        &self,
        record: Record,
        settings: &EtcdSettings,
        api_prefix: &str,
        tools: Tools<'_>,
    ) -> Result<(), Cause> {
        let mut args = self.plan_args(&record.name, settings);
        if record.is_member {
            step("checking etcd's data dir", self.check_is_still_member(&record)).await?;
        } else if record.peers.is_empty() {
            skip("joining as a learner", "this is the first member");
        } else {
            let cluster = step("joining as a learner", self.enter(&record)).await?;
            args.set("initial-cluster-state", "existing");
            cluster.map(|cluster| args.set("initial-cluster", cluster));
        }
        step("starting etcd", self.certificates.launch(&args, tools)).await?;
        let synced =
            wait_for("this member to be in sync", PATIENCE, || async { self.try_sync(&record).await.map_err(text) });
        step("waiting for etcd to be in sync", synced).await?;
        let secure = || async {
            auth::ensure(&self.root().connect(Duration::ZERO).await.map_err(text)?, api_prefix).await.map_err(text)
        };
        step("setting up etcd's auth", wait_for("etcd to take its users", PATIENCE, secure)).await?;
        Ok(step("marking this server as a member", async {
            self.home.save_record(&Record { is_member: true, ..record })
        })
        .await?)
    }

    fn plan_args(&self, name: &str, settings: &EtcdSettings) -> Args {
        let addresses = std::collections::BTreeSet::from([LOOPBACK, self.address]);
        let metrics = addresses.iter().filter(|address| settings.exposes_metrics || address.is_loopback());
        let mut args = self.certificates.plan_args(&self.home, name, self.address);
        args.join("listen-client-urls", addresses.iter().map(|&address| url(address, CLIENT_PORT)))
            .set("listen-peer-urls", url(self.address, PEER_PORT))
            .join(
                "listen-metrics-urls",
                metrics.map(|&address| format!("http://{}", SocketAddr::new(address, METRICS_PORT))),
            )
            // A lost leader is replaced in 1.5 to 3 s, and a slow disk gets half as much slack again as by default.
            .set("heartbeat-interval", 250)
            .set("election-timeout", 1500)
            .set("watch-progress-notify-interval", "5s")
            .set("feature-gates", "InitialCorruptCheck=true,CompactHashCheck=true")
            .apply(&settings.args);
        args
    }

    async fn check_is_still_member(&self, record: &Record) -> Result<(), Error> {
        if !self.home.has_data() {
            return Err(Error::LostData(self.home.0.clone()));
        }
        self.check_not_removed(record).await
    }

    /// Only a peer with a quorum is believed. All are asked, since old members can have a quorum of their own.
    pub(crate) async fn check_not_removed(&self, record: &Record) -> Result<(), Error> {
        let disowns = |url: &String| {
            let peer = self.root().at(vec![url.clone()]);
            let ask = async move { membership::seats(&peer.connect(Duration::ZERO).await?).await };
            async {
                let seats = tokio::time::timeout(Duration::from_secs(3), ask).await;
                matches!(seats, Ok(Ok(seats)) if seats.iter().all(|seat| seat.name != record.name))
            }
        };
        let verdicts = futures::future::join_all(record.peers.iter().map(disowns)).await;
        if verdicts.contains(&true) { Err(Error::Removed(self.home.0.clone())) } else { Ok(()) }
    }

    /// Has the cluster list this member, and gives the `initial-cluster` to start with, if one is needed.
    async fn enter(&self, record: &Record) -> Result<Option<String>, Cause> {
        let (peers, own_url) = (self.root().at(record.peers.clone()), url(self.address, PEER_PORT));
        let attempt = || async {
            let peer = match peers.connect(Duration::ZERO).await {
                // It may have become a voter already, and be what the quorum lacks.
                Err(_) if self.home.has_data() => return Ok(Ok(None)),
                outcome => outcome?,
            };
            loop {
                let seats = membership::seats(&peer).await?;
                match plan_join(&seats, &record.name, &own_url, self.home.has_data()) {
                    JoinStep::Start => return Ok(Ok(Some(membership::render_cluster(&seats, &record.name, &own_url)))),
                    JoinStep::Refuse(member) => return Ok(Err(Error::NameTaken(member))),
                    JoinStep::Remove(id) => _ = membership::remove(&peers, &peer, |seat| seat.id == id).await?,
                    JoinStep::Add => {
                        files::ensure_absent(&self.home.data())?;
                        membership::add_learner(&peer, &own_url).await?;
                    }
                }
            }
        };
        Ok(wait_for("a turn to join etcd, whose members must all be running", PATIENCE, || async {
            attempt().await.map_err(text)
        })
        .await??)
    }

    /// etcd itself refuses to promote a learner that is behind.
    async fn try_sync(&self, record: &Record) -> Result<(), Error> {
        let root = self.root();
        let local = root.reach(&root.endpoints[0]).await?;
        let status = local.ask("get the status", local.client.clone().status()).await?;
        let id = status.header().map_or(0, |header| header.member_id());
        if status.is_learner() {
            let peer = root.at(record.peers.clone()).connect(Duration::ZERO).await?;
            // A follower would pass the request on without the certificate that gives the right to it.
            let leader = membership::seats(&peer).await?.into_iter().find(|seat| seat.id == status.leader());
            let leader =
                if let Some(url) = leader.and_then(|seat| seat.client_url) { root.reach(&url).await? } else { peer };
            leader.ask("promote this member", leader.client.clone().member_promote(id)).await?;
        }
        local.revision().await?;
        let own_url = url(self.address, PEER_PORT);
        if membership::seats(&local).await?.iter().any(|seat| seat.id == id && seat.peer_url != own_url) {
            local.ask("announce this member's new address", local.client.clone().member_update(id, [own_url])).await?;
        }
        Ok(())
    }
}
