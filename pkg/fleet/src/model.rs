//! What the planner knows of the file and the hosts.

use serde::{Deserialize, Serialize};

/// The roles that decide what a host runs. With neither, it runs an agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    pub etcd: bool,
    pub control_plane: bool,
}

impl Stack {
    pub fn is_server(self) -> bool {
        self.etcd || self.control_plane
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Down,
    /// It runs, but it or its Node is not ready.
    Unwell,
    Well,
}

/// Where a host stands in etcd, by its own data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It has no member, or one that does not answer with a quorum.
    Apart,
    InSync,
    /// It has the data of a member that was removed.
    Ousted,
}

/// A host that `up` has begun on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Installation {
    pub stack: Stack,
    pub health: Health,
    pub standing: Standing,
    /// It has a cluster's keys.
    pub is_seeded: bool,
    pub has_our_binary: bool,
    /// It was started with the settings that the file gives for `stack`.
    pub has_our_settings: bool,
    /// So are the files that take no restart.
    pub is_tidy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sight {
    Unreachable,
    Bare,
    Ours(Installation),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeState {
    pub is_marked: bool,
    /// It is a worker, and is to stay without that role.
    pub sheds_work: bool,
    pub is_drained: bool,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    /// `None` for one that has left the file.
    pub wanted: Option<Stack>,
    pub sight: Sight,
    pub node: Option<NodeState>,
    /// The cluster knows how to reach it, for when it leaves the file.
    pub is_enrolled: bool,
}

impl Host {
    pub fn found(&self) -> Option<Installation> {
        if let Sight::Ours(found) = self.sight { Some(found) } else { None }
    }

    /// What it runs now.
    pub fn stack(&self) -> Stack {
        self.found().map(|found| found.stack).unwrap_or_default()
    }

    pub fn is(&self, test: impl Fn(Installation) -> bool) -> bool {
        self.found().is_some_and(test)
    }

    pub fn wants(&self, test: impl Fn(Stack) -> bool) -> bool {
        self.wanted.is_some_and(test)
    }

    pub fn is_well(&self) -> bool {
        self.is(|found| found.health == Health::Well)
    }

    pub fn is_in_sync(&self) -> bool {
        self.is(|found| found.standing == Standing::InSync)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Empty for a learner that has not started.
    pub node: String,
    pub is_learner: bool,
}

#[derive(Clone, Debug)]
pub struct World {
    pub hosts: Vec<Host>,
    /// `None` without a quorum. There are none if the datastore is external.
    pub members: Option<Vec<Member>>,
    pub is_external: bool,
    /// Without it, no host has a `node` or is enrolled.
    pub has_api: bool,
    /// The kubeconfig beside the file shows that there has been a cluster.
    pub has_existed: bool,
    pub has_its_addons: bool,
    /// How many workers may be away at once.
    pub batch: usize,
}

impl World {
    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.iter().find(|host| host.name == name)
    }

    pub fn member(&self, host: &Host) -> Option<&Member> {
        self.members.iter().flatten().find(|member| member.node == host.name)
    }

    pub fn is_voter(&self, host: &Host) -> bool {
        self.member(host).is_some_and(|member| !member.is_learner)
    }

    pub fn has_quorum(&self) -> bool {
        self.members.is_some()
    }
}
