//! Links between hosts. No link ever has an end in the machine's own namespace.

use super::Host;
use crate::{Cmd, Machine};

/// These two are from a range that is reserved for documentation.
pub const NODE_ADDRESS: &str = "198.51.100.2";
pub const OUTSIDE_ADDRESS: &str = "198.51.100.1";

impl Host {
    /// Joins two hosts by a cable. Each end is up and has no address, so either can be a port of a bridge.
    pub fn connect(&self, link: &str, peer: &Host, peer_link: &str) {
        // Only the machine's own pid namespace can name both hosts.
        let mut ip = self.nsenter();
        ip.args(["--net", "ip", "link", "add", link, "up", "type", "veth", "peer", "name", peer_link]);
        ip.args(["netns", &peer.pid.to_string()]);
        Cmd::new("ip link add", ip).run();
        peer.run(&format!("ip link set {peer_link} up"));
    }

    /// Gives this host [`NODE_ADDRESS`], and a default route to a new host at [`OUTSIDE_ADDRESS`], which is returned.
    /// That one forwards nothing, and has no route to pods or Services.
    pub fn connect_outside(&self) -> Host {
        let outside = Host::boot("outside");
        self.connect("eth0", &outside, "eth0");
        outside.run(&format!("ip address add {OUTSIDE_ADDRESS}/24 dev eth0"));
        self.run(&format!("ip address add {NODE_ADDRESS}/24 dev eth0; ip route add default via {OUTSIDE_ADDRESS}"));
        outside
    }
}

/// A switch that leads nowhere, with both address families. Host number N has `198.51.100.N` and `2001:db8:100::N`.
pub struct Lan(Host);

impl Lan {
    pub fn boot() -> Self {
        let switch = Host::boot("switch");
        switch.run(&format!(
            "ip link add lan up type bridge; ip address add {OUTSIDE_ADDRESS}/24 dev lan
             ip address add 2001:db8:100::1/64 dev lan nodad"
        ));
        Self(switch)
    }

    pub fn address(number: u8) -> String {
        format!("198.51.100.{number}")
    }

    /// A new host, with Coracle and the example image. `number` is from 2 up.
    pub fn host(&self, name: &str, number: u8) -> Host {
        let host = self.bare_host(name, number);
        crate::install(&host);
        crate::install_example_image(&host);
        host
    }

    pub fn bare_host(&self, name: &str, number: u8) -> Host {
        let host = Host::boot(name);
        host.connect("eth0", &self.0, &format!("port{number}"));
        self.0.run(&format!("ip link set port{number} master lan"));
        host.run(&format!(
            "ip address add {}/24 dev eth0; ip route add default via {OUTSIDE_ADDRESS}
             ip address add 2001:db8:100::{number}/64 dev eth0 nodad; ip route add default via 2001:db8:100::1",
            Self::address(number)
        ));
        host
    }

    /// The host's link stays up, and its packets vanish.
    pub fn cut_off(&self, number: u8) {
        self.0.run(&format!("ip link set port{number} nomaster"));
    }

    pub fn reconnect(&self, number: u8) {
        self.0.run(&format!("ip link set port{number} master lan"));
    }
}
