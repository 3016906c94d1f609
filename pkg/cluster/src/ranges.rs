//! The address ranges that the cluster was created with. With others, the controller manager would crash for ever.

use coracle_config::NetworkSettings;
use coracle_workflow::Cause;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::datastore::Datastore;

const KEY: &[u8] = b"/coracle/ranges";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize, PartialEq)]
struct Ranges {
    format: u32,
    pods: Vec<IpNet>,
    services: Vec<IpNet>,
}

impl Ranges {
    /// A pod range may grow around the nodes' shares of it.
    fn may_become(&self, new: &Self) -> bool {
        self.services == new.services && self.pods.iter().zip(&new.pods).all(|(old, new)| new.contains(old))
    }
}

pub async fn ensure_unchanged(network: &NetworkSettings, store: &Datastore) -> Result<(), Cause> {
    let wanted = Ranges { format: FORMAT, pods: network.pods.clone(), services: network.services.clone() };
    let plan = |found: Option<&[u8]>| match found.map(serde_json::from_slice::<Ranges>).transpose()? {
        Some(stored) if !stored.may_become(&wanted) => {
            let join = |ranges: &[IpNet]| ranges.iter().map(IpNet::to_string).collect::<Vec<_>>().join(",");
            Err(Error::RangesChanged { pods: join(&stored.pods), services: join(&stored.services) }.into())
        }
        _ => Ok(Some(serde_json::to_vec(&wanted)?)),
    };
    store.update(KEY, plan).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wider_pod_range_is_accepted() {
        let ranges = |pods: &str, services: &str| Ranges {
            format: FORMAT,
            pods: vec![pods.parse().unwrap()],
            services: vec![services.parse().unwrap()],
        };
        let old = ranges("10.42.0.0/17", "10.43.0.0/16");
        assert!(old.may_become(&ranges("10.42.0.0/16", "10.43.0.0/16")));
        assert!(!old.may_become(&ranges("10.52.0.0/16", "10.43.0.0/16")));
        assert!(!old.may_become(&ranges("10.42.0.0/17", "10.53.0.0/16")));
    }
}
