//! Both ends of the DNS child.
//!
//! It reads strangers' bytes, so it is a process of its own that gives up root and holds one read-only identity. It
//! outlives the server, so that pods can find each other during a restart.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use coracle_config::{Layout, RUN_DIR};
use coracle_host::files::{self, Access, At};
use coracle_host::{ports, privileges};
use coracle_network::NodeAddresses;
use coracle_pki::Login;
use coracle_supervisor::Program;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::{Credentials, Error, Node};

/// The hidden subcommand that calls [`serve_dns`].
pub const DNS_COMMAND: &str = "serve-dns";

const NAME: &str = "dns";

/// A file, since it holds a key.
#[derive(Serialize, Deserialize)]
struct Orders {
    settings: coracle_dns::Settings,
    login: Login,
}

pub fn extras_file() -> PathBuf {
    Path::new(RUN_DIR).join("dns-extras.json")
}

/// Fails if something other than our own child holds the port, which would then pass for it.
pub fn check_dns_port(addresses: &NodeAddresses) -> Result<(), Error> {
    if !coracle_supervisor::is_running(&Layout::lasting_processes(), NAME) {
        for &ip in &addresses.ips {
            ports::check_free((ip, coracle_dns::PORT).into(), "cluster DNS", "add --disable coredns")?;
        }
    }
    Ok(())
}

/// Copies the child's certificate to where it can read it, and gives that path. Call it after each renewal.
pub fn share_dns_certificate(credentials: &Credentials) -> Result<PathBuf, Error> {
    let path = Path::new(RUN_DIR).join("dns.crt");
    files::ensure_file(&path, credentials.dns.login.holder.load()?.cert.as_bytes(), Access::PUBLIC)?;
    Ok(path)
}

/// Adopts the running child if it is this program with these settings, and otherwise replaces or stops it.
pub async fn ensure(node: &Node<'_>) -> Result<(), Error> {
    let records = Layout::lasting_processes();
    if !node.shared.serves_dns {
        return Ok(node.supervisor.retire(NAME, &records).await?);
    }
    let network = node.network;
    let listen: Vec<SocketAddr> = node.addresses.ips.iter().map(|&ip| (ip, coracle_dns::PORT).into()).collect();
    let host_resolvers = || coracle_dns::host_resolv_conf(|path| std::fs::read_to_string(path).ok());
    let settings = coracle_dns::Settings {
        listen: listen.clone(),
        domain: network.domain.clone(),
        service_ips: network.dns.clone(),
        // The host's own queries are masqueraded to whichever of its addresses the kernel picks.
        clients: network.pods.iter().copied().chain(node.addresses.held.iter().map(|(_, ip)| (*ip).into())).collect(),
        resolv_conf: node.node.resolv_conf.clone().unwrap_or_else(host_resolvers),
        extras: extras_file(),
    };
    let path = node.layout.agent_settings().join("dns.json");
    let mut login = node.credentials.dns.login.clone();
    login.holder.cert = share_dns_certificate(node.credentials)?;
    let orders = serde_json::to_vec(&Orders { settings, login }).at("write", &path)?;
    files::ensure_file(&path, &orders, Access::PRIVATE)?;

    let args = vec![DNS_COMMAND.to_owned(), path.to_string_lossy().into_owned()];
    let program = Program::own_lasting(NAME, args, &coracle_pki::sha256_hex(&orders), records)?;
    let probe = async || TcpStream::connect(&listen[..]).await.map(drop).map_err(|error| error.to_string());
    node.supervisor.start(program, probe).await?;
    Ok(())
}

/// The child's main. It must be called before any thread exists, and serves until the process is ended.
pub fn serve_dns(orders: &Path) -> Result<(), Error> {
    let json = files::load(orders)?.ok_or(io::ErrorKind::NotFound).at("read", orders)?;
    let Orders { settings, login } = serde_json::from_slice(&json).at("read", orders)?;
    let sockets = coracle_dns::Sockets::bind(&settings.listen)?;
    std::env::set_current_dir("/").and_then(|()| privileges::give_up_root(privileges::NOBODY)).map_err(Error::Dns)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Dns)?.block_on(async {
        let client = coracle_api::connect(&login).await?;
        Ok(coracle_dns::run(sockets, settings, client, CancellationToken::new()).await?)
    })
}
