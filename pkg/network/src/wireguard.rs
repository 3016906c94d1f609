//! This node's WireGuard key, and the peers of its link.

use std::net::SocketAddr;
use std::path::Path;

use aws_lc_rs::agreement::{PrivateKey, X25519};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_host::files::{self, Access};
use ipnet::IpNet;
use nl_wireguard::{WireguardIpAddress, WireguardParsed, WireguardPeerParsed};
use tokio_util::task::AbortOnDropHandle;

use crate::netlink::failed;
use crate::overlay::WIREGUARD_PORT;
use crate::{Error, OVERLAY};

/// Keeps a NAT's mapping open, in seconds.
const KEEPALIVE: u16 = 25;

/// Both halves are Base64. It has no `Debug`.
pub struct WireGuardKey {
    private: String,
    pub public: String,
}

fn decode(text: &[u8]) -> Option<[u8; 32]> {
    BASE64_STANDARD.decode(text).ok()?.try_into().ok()
}

impl WireGuardKey {
    /// The key in this file, made anew if it is missing or damaged.
    pub fn ensure(path: &Path) -> Result<Self, Error> {
        let mut fresh = [0; 32];
        aws_lc_rs::rand::fill(&mut fresh).map_err(failed("make a key"))?;
        let bytes = files::load(path)?.and_then(|text| decode(&text)).unwrap_or(fresh);
        let key = PrivateKey::from_private_key(&X25519, &bytes).map_err(failed("make a key"))?;
        let public = BASE64_STANDARD.encode(key.compute_public_key().map_err(failed("make a key"))?);
        let private = BASE64_STANDARD.encode(bytes);
        files::ensure_file(path, private.as_bytes(), Access::PRIVATE)?;
        Ok(Self { private, public })
    }

    /// Peers that stay keep their sessions.
    pub(crate) async fn ensure_peers(&self, wanted: &[(String, SocketAddr, Vec<IpNet>)]) -> Result<(), Error> {
        // The library's errors can quote the message that failed, with the key in it.
        let failed_to = |action: &str, error: nl_wireguard::WireguardError| Error::Netlink {
            action: action.into(),
            source: error.msg.into(),
        };
        let (connection, mut handle, _) = nl_wireguard::new_connection().map_err(failed("open a netlink socket"))?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let found = handle.get_by_name(OVERLAY).await.map_err(|error| failed_to("read the WireGuard link", error))?;
        let mut missing: Vec<_> = wanted.iter().filter(|(key, ..)| decode(key.as_bytes()).is_some()).collect();
        for peer in found.peers.unwrap_or_default() {
            let (key, ranges) = (peer.public_key.unwrap_or_default(), peer.allowed_ips.unwrap_or_default());
            let has = |range: &IpNet| {
                ranges.iter().any(|found| (found.ip_addr, found.prefix_length) == (range.addr(), range.prefix_len()))
            };
            // A peer that has been heard from keeps its endpoint, which WireGuard follows through a NAT.
            let is_heard = peer.last_handshake.is_some_and(|at| !at.is_zero());
            let fits = |(wanted, endpoint, all): &&(String, SocketAddr, Vec<IpNet>)| {
                *wanted == key
                    && all.len() == ranges.len()
                    && all.iter().all(has)
                    && (is_heard || peer.endpoint == Some(*endpoint))
            };
            match missing.iter().position(fits) {
                Some(at) => _ = missing.swap_remove(at),
                None => handle
                    .remove_peer(OVERLAY, &key)
                    .await
                    .map_err(|error| failed_to("remove a WireGuard peer", error))?,
            }
        }
        let peer = |(key, endpoint, ranges): &(String, SocketAddr, Vec<IpNet>)| {
            let allowed = |range: &IpNet| WireguardIpAddress {
                ip_addr: range.addr(),
                prefix_length: range.prefix_len(),
                flags: None,
            };
            let mut peer = WireguardPeerParsed::default();
            (peer.public_key, peer.endpoint, peer.persistent_keepalive) =
                (Some(key.clone()), Some(*endpoint), Some(KEEPALIVE));
            peer.allowed_ips = Some(ranges.iter().map(allowed).collect());
            peer
        };
        let mut settings = WireguardParsed::default();
        (settings.iface_name, settings.listen_port) = (Some(OVERLAY.to_owned()), Some(WIREGUARD_PORT));
        (settings.private_key, settings.peers) =
            (Some(self.private.clone()), Some(missing.into_iter().map(peer).collect()));
        handle.set(settings).await.map_err(|error| failed_to("set up the WireGuard link", error))
    }
}
