//! Reads and changes links, addresses and routes.

use std::net::IpAddr;

use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteType};
use rtnetlink::{Handle, LinkBridge, RouteMessageBuilder};
use tokio_util::task::AbortOnDropHandle;

use crate::addresses::{DefaultRoute, Link, Observed};
use crate::{ANCHOR, Error, NodeAddresses};

pub struct Netlink {
    pub handle: Handle,
    _connection: AbortOnDropHandle<()>,
}

pub fn failed<E: std::error::Error + Send + Sync + 'static>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
    move |source| Error::Netlink { action: action.into(), source: source.into() }
}

/// The first attribute of this variant.
macro_rules! attribute {
    ($message:expr, $variant:path) => {
        $message
            .attributes
            .iter()
            .find_map(|found| if let $variant(value) = found { Some(value.clone()) } else { None })
    };
}
pub(crate) use attribute;

impl Netlink {
    pub fn connect() -> Result<Self, Error> {
        let (connection, handle, _) = rtnetlink::new_connection().map_err(failed("open a netlink socket"))?;
        Ok(Self { handle, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    async fn links(&self) -> Result<Vec<LinkMessage>, Error> {
        self.handle.link().get().execute().try_collect().await.map_err(failed("list the network links"))
    }

    pub async fn find_link_with_alias(&self, name: &str, alias: &str) -> Result<Option<u32>, Error> {
        let fits = |link: &LinkMessage| {
            attribute!(link, LinkAttribute::IfName).as_deref() == Some(name)
                && attribute!(link, LinkAttribute::IfAlias).as_deref() == Some(alias)
                && link.header.flags.contains(LinkFlags::Up)
        };
        Ok(self.links().await?.into_iter().find(fits).map(|link| link.header.index))
    }

    pub async fn find_link(&self, name: &str) -> Result<Option<u32>, Error> {
        let named = |link: &LinkMessage| attribute!(link, LinkAttribute::IfName).as_deref() == Some(name);
        Ok(self.links().await?.into_iter().find(named).map(|link| link.header.index))
    }

    pub async fn observe(&self) -> Result<Observed, Error> {
        let addresses: Vec<AddressMessage> =
            self.handle.address().get().execute().try_collect().await.map_err(failed("list the addresses"))?;
        let link = |link: LinkMessage| {
            let on_link = addresses.iter().filter(|address| address.header.index == link.header.index);
            link.header.flags.contains(LinkFlags::Up).then_some(Link {
                index: link.header.index,
                name: attribute!(link, LinkAttribute::IfName)?,
                mtu: attribute!(link, LinkAttribute::Mtu)?,
                addresses: on_link.filter_map(lasting_address).collect(),
            })
        };
        // A router may hold very many routes, so they are sifted as they arrive.
        let routes = self.handle.route().get(RouteMessage::default()).execute();
        let default_routes = routes.try_filter_map(async |route| Ok(default_route(&route))).try_collect().await;
        Ok(Observed {
            links: self.links().await?.into_iter().filter_map(link).collect(),
            default_routes: default_routes.map_err(failed("list the routes"))?,
        })
    }

    /// Gives the anchor link its addresses and routes, or removes it if it needs none.
    pub async fn ensure_anchor(&self, plan: &NodeAddresses) -> Result<(), Error> {
        let held = self.observe().await?.links.into_iter().find(|link| link.name == ANCHOR).map(|link| link.addresses);
        let is_needed = !plan.invented.is_empty() || !plan.unrouted.is_empty();
        if !is_needed || held.is_none_or(|held| held.iter().any(|address| !plan.invented.contains(address))) {
            self.remove_link(ANCHOR).await?;
        }
        if !is_needed {
            return Ok(());
        }
        if self.find_link(ANCHOR).await?.is_none() {
            let create = self.handle.link().add(LinkBridge::new(ANCHOR).up().build());
            create.execute().await.map_err(failed("create a bridge (the kernel needs CONFIG_BRIDGE)"))?;
        }
        let index = self.find_link(ANCHOR).await?.unwrap_or_default();
        for &address in &plan.invented {
            let mut add = self.handle.address().add(index, address, IpNet::from(address).prefix_len()).replace();
            // Nobody else is on this link, and an IPv6 address cannot be used while it is being probed.
            add.message_mut().header.flags |= AddressHeaderFlags::Nodad;
            add.execute().await.map_err(failed(format!("give {ANCHOR} the address {address}")))?;
        }
        for &(range, source) in &plan.unrouted {
            let action = format!("add a route to {range}");
            let route = RouteMessageBuilder::<IpAddr>::new().output_interface(index);
            let route =
                route.destination_prefix(range.addr(), range.prefix_len()).and_then(|route| route.pref_source(source));
            let route = route.map_err(failed(&action))?.build();
            self.handle.route().add(route).replace().execute().await.map_err(failed(&action))?;
        }
        Ok(())
    }

    pub async fn remove_link(&self, name: &str) -> Result<(), Error> {
        let Some(index) = self.find_link(name).await? else { return Ok(()) };
        self.handle.link().del(index).execute().await.map_err(failed(format!("remove the link {name}")))
    }
}

fn lasting_address(message: &AddressMessage) -> Option<IpAddr> {
    // On a point-to-point link `Address` is the peer's.
    let address = attribute!(message, AddressAttribute::Local).or(attribute!(message, AddressAttribute::Address))?;
    let fleeting = match address {
        IpAddr::V4(address) => address.is_link_local(),
        // For IPv6, the secondary flag marks a temporary privacy address.
        IpAddr::V6(_) => {
            message.header.flags.intersects(AddressHeaderFlags::Secondary | AddressHeaderFlags::Deprecated)
        }
    };
    (message.header.scope == AddressScope::Universe && !fleeting).then_some(address)
}

fn default_route(route: &RouteMessage) -> Option<DefaultRoute> {
    let header = &route.header;
    let is_default = header.destination_prefix_length == 0
        && header.table == RouteHeader::RT_TABLE_MAIN
        && header.kind == RouteType::Unicast
        && matches!(header.address_family, AddressFamily::Inet | AddressFamily::Inet6);
    let first_hop = || Some(attribute!(route, RouteAttribute::MultiPath)?.first()?.interface_index);
    is_default.then(|| DefaultRoute {
        is_ipv4: header.address_family == AddressFamily::Inet,
        link: attribute!(route, RouteAttribute::Oif).or_else(first_hop),
        metric: attribute!(route, RouteAttribute::Priority).unwrap_or(0),
    })
}
