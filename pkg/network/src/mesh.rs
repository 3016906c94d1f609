//! Makes the kernel's links, neighbours and routes agree with an overlay's plan.

use std::collections::BTreeSet;
use std::net::IpAddr;

use coracle_config::PodNetwork;
use coracle_host::kernel;
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol};
use rtnetlink::{LinkBridge, LinkUnspec, LinkVxlan, LinkWireguard, RouteMessageBuilder};

use crate::netlink::{Netlink, attribute, failed};
use crate::overlay::{self, Mapping, Peer, Plan, Route, VXLAN_PORT};
use crate::{BRIDGE, Error, OVERLAY, WireGuardKey};

/// Marks our routes. No routing daemon that iproute2 knows uses this number.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(93);

/// This node's part in the pod network.
pub struct Mesh {
    pub kind: PodNetwork,
    /// The cluster's pod ranges.
    pub ranges: Vec<IpNet>,
    pub local: IpAddr,
    pub mtu: u32,
    pub key: Option<WireGuardKey>,
}

impl Mesh {
    /// It changes only what differs, and goes on past a peer that cannot be set up. A lone node opens no port.
    pub async fn ensure(&self, own: &[IpNet], peers: &[Peer]) -> Result<(), Error> {
        let (netlink, plan) = (Netlink::connect()?, overlay::plan(self.kind, &self.ranges, own, peers));
        self.ensure_bridge(&netlink, own).await?;
        if own.is_empty() || !plan.routes.iter().any(|route| route.is_tunnelled) {
            netlink.remove_link(OVERLAY).await?;
            let direct = plan.routes.into_iter().filter(|route| !route.is_tunnelled).collect();
            return netlink.ensure_routes(&direct, 0).await;
        }
        let index = self.ensure_link(&netlink, own).await?;
        let reached = match &self.key {
            Some(key) => key.ensure_peers(&plan.secured).await,
            None => netlink.ensure_neighbours(&plan, index).await,
        };
        netlink.ensure_routes(&plan.routes, index).await.and(reached)?;
        plan.copycat.map_or(Ok(()), |address| Err(Error::CopiedKey(address)))
    }

    /// The bridge plugin would make it only for the first pod, but the ingress calls other nodes' pods from its address.
    async fn ensure_bridge(&self, netlink: &Netlink, own: &[IpNet]) -> Result<(), Error> {
        if own.is_empty() || netlink.find_link(BRIDGE).await?.is_some() {
            return Ok(());
        }
        // Without one of its own, its hardware address would change with its ports.
        let link = LinkBridge::new(BRIDGE).address(overlay::hardware_address(own).into()).mtu(self.mtu).up().build();
        netlink
            .handle
            .link()
            .add(link)
            .execute()
            .await
            .map_err(failed("create a bridge (the kernel needs CONFIG_BRIDGE)"))?;
        let index = netlink.find_link(BRIDGE).await?.unwrap_or_default();
        for range in own {
            let Some(gateway) = range.hosts().find(|address| *address != range.network()) else { continue };
            let mut add = netlink.handle.address().add(index, gateway, range.prefix_len()).replace();
            add.message_mut().header.flags |= AddressHeaderFlags::Nodad;
            add.execute().await.map_err(failed(format!("give {BRIDGE} the address {gateway}")))?;
        }
        Ok(())
    }

    /// The link's alias says how it was made, so one that still fits is left running.
    async fn ensure_link(&self, netlink: &Netlink, own: &[IpNet]) -> Result<u32, Error> {
        let recipe = format!("{} from {} for {own:?} with MTU {}", self.kind.name(), self.local, self.mtu);
        if let Some(index) = netlink.find_link_with_alias(OVERLAY, &recipe).await? {
            return Ok(index);
        }
        netlink.remove_link(OVERLAY).await?;
        let vxlan =
            LinkVxlan::new(OVERLAY, 1).port(VXLAN_PORT).learning(false).address(overlay::hardware_address(own).into());
        let (driver, link) = match self.local {
            _ if self.key.is_some() => ("wireguard", LinkWireguard::new(OVERLAY).mtu(self.mtu).up().build()),
            IpAddr::V4(local) => ("vxlan", vxlan.local(local).mtu(self.mtu).up().build()),
            IpAddr::V6(local) => ("vxlan", vxlan.local6(local).mtu(self.mtu).up().build()),
        };
        kernel::request_modules(&[driver]).await;
        let action =
            format!("create a {driver} link (the kernel needs that driver, or choose another --flannel-backend)");
        netlink.handle.link().add(link).execute().await.map_err(failed(action))?;
        let index = netlink.find_link(OVERLAY).await?.unwrap_or_default();
        // The host's own packets to pods leave from these, so that the answers come back the same way.
        for address in own.iter().map(IpNet::network) {
            let mut add = netlink.handle.address().add(index, address, IpNet::from(address).prefix_len());
            add.message_mut().header.flags |= AddressHeaderFlags::Nodad;
            add.execute().await.map_err(failed(format!("give {OVERLAY} the address {address}")))?;
        }
        let name_it = netlink.handle.link().set(LinkUnspec::new_with_index(index).alias(recipe).build());
        name_it.execute().await.map_err(failed(format!("describe {OVERLAY}")))?;
        Ok(index)
    }
}

fn route_address(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn read_route(message: &RouteMessage, overlay: u32) -> Option<Route> {
    let to = route_address(attribute!(message, RouteAttribute::Destination)?)?;
    Some(Route {
        to: IpNet::new(to, message.header.destination_prefix_length).ok()?,
        via: attribute!(message, RouteAttribute::Gateway).and_then(route_address),
        is_tunnelled: attribute!(message, RouteAttribute::Oif) == Some(overlay),
    })
}

fn read_mapping(message: &NeighbourMessage) -> Option<Mapping> {
    let address = match attribute!(message, NeighbourAttribute::Destination)? {
        NeighbourAddress::Inet(address) => address.into(),
        NeighbourAddress::Inet6(address) => address.into(),
        // A forwarding entry's family is the bridge's, so its address comes as bytes.
        NeighbourAddress::Other(bytes) => <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
            .ok()?,
        _ => return None,
    };
    Some((address, attribute!(message, NeighbourAttribute::LinkLayerAddress)?.try_into().ok()?))
}

impl Netlink {
    /// Makes these the only routes of ours.
    pub(crate) async fn ensure_routes(&self, wanted: &BTreeSet<Route>, overlay: u32) -> Result<(), Error> {
        let all = self.handle.route().get(RouteMessage::default()).execute();
        let ours =
            all.try_filter(|route| std::future::ready(route.header.protocol == PROTOCOL)).try_collect::<Vec<_>>().await;
        let (mut missing, mut outcome) = (wanted.clone(), Ok(()));
        for message in ours.map_err(failed("list the routes"))? {
            if !read_route(&message, overlay).is_some_and(|route| missing.remove(&route)) {
                outcome =
                    outcome.and(self.handle.route().del(message).execute().await.map_err(failed("remove a route")));
            }
        }
        for route in missing {
            outcome = outcome.and(self.add_route(route, overlay).await);
        }
        outcome
    }

    async fn add_route(&self, Route { to, via, is_tunnelled }: Route, overlay: u32) -> Result<(), Error> {
        let hint = if is_tunnelled { "" } else { " (with host-gw, all nodes must share a link)" };
        let action = format!("add a route to {to}{hint}");
        let route =
            RouteMessageBuilder::<IpAddr>::new().protocol(PROTOCOL).destination_prefix(to.addr(), to.prefix_len());
        let route = match (via, is_tunnelled) {
            (Some(via), true) => route.and_then(|route| route.output_interface(overlay).onlink().gateway(via)),
            (Some(via), false) => route.and_then(|route| route.gateway(via)),
            (None, _) => route.map(|route| route.output_interface(overlay)),
        };
        self.handle
            .route()
            .add(route.map_err(failed(&action))?.build())
            .replace()
            .execute()
            .await
            .map_err(failed(&action))
    }

    async fn ensure_neighbours(&self, plan: &Plan, index: u32) -> Result<(), Error> {
        let (neighbours, mut outcome) = (self.handle.neighbours(), Ok(()));
        for (family, wanted) in [(AddressFamily::Unspec, &plan.neighbours), (AddressFamily::Bridge, &plan.forwarding)] {
            let all = neighbours.get().set_address_family(family).execute();
            let ours =
                all.try_filter(|entry| std::future::ready(entry.header.ifindex == index)).try_collect::<Vec<_>>().await;
            let mut missing = wanted.clone();
            for message in ours.map_err(failed("list the neighbours"))? {
                // The kernel keeps entries of its own for multicast.
                if read_mapping(&message).is_some_and(|found| !found.0.is_multicast() && !missing.remove(&found)) {
                    outcome =
                        outcome.and(neighbours.del(message).execute().await.map_err(failed("remove a neighbour")));
                }
            }
            for (address, hardware) in missing {
                let add = match family {
                    AddressFamily::Bridge => {
                        neighbours.add_bridge(index, &hardware).flags(NeighbourFlags::Own).destination(address)
                    }
                    _ => neighbours.add(index, address).link_layer_address(&hardware),
                };
                outcome =
                    outcome.and(add.replace().execute().await.map_err(failed(format!("add the neighbour {address}"))));
            }
        }
        outcome
    }
}
