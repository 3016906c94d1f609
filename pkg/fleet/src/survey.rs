//! Makes a [`World`] of what the hosts and the cluster say.

use coracle_pki::sha256_hex;
use coracle_workflow::Cause;
use serde::de::DeserializeOwned;

use crate::file::Node;
use crate::fleet::{ANSWER, Fleet, Link, Machine};
use crate::model::{Health, Host, Installation, NodeState, Sight, Standing, World};
use crate::protocol::{AddonState, Changes, Condition, Members, Report, Request, View};
use crate::render::{self, Files};

pub struct Survey<'a> {
    pub fleet: &'a Fleet<'a>,
    /// Their text, by name.
    pub addons: &'a Files,
    pub members: Option<Members>,
    pub view: Option<View>,
}

/// The first answer from a host that passes the test.
async fn ask_any<T: DeserializeOwned>(
    fleet: &Fleet<'_>,
    test: impl Fn(&Report) -> bool,
    request: impl Fn() -> Request,
) -> Option<T> {
    for (session, _) in fleet.machines.iter().filter_map(Machine::open).filter(|(_, report)| test(report)) {
        if let Ok(Ok(answer)) = tokio::time::timeout(ANSWER, session.call(request())).await {
            return Some(answer);
        }
    }
    None
}

pub fn serves_api(report: &Report) -> bool {
    report.is_ready && report.record.as_ref().is_some_and(|record| record.stack.control_plane)
}

/// Why an add-on is not deployed as its text says.
pub fn check_addons(addons: &Files, view: &View) -> Result<(), String> {
    addons.iter().try_for_each(|(name, text)| match view.addons.get(name) {
        Some(AddonState::Deployed(digest))
            if digest.as_ref().is_none_or(|digest| *digest == sha256_hex(text.as_bytes())) =>
        {
            Ok(())
        }
        Some(AddonState::Pending(message)) => {
            Err(format!("the add-on {name} is not deployed: {}", crate::session::harmless(message)))
        }
        _ => Err(format!("the add-on {name} has not been read")),
    })
}

impl<'a> Survey<'a> {
    /// The hosts' reports must be older than this, so that a member that it lacks was removed and is not just joining.
    pub async fn take(fleet: &'a Fleet<'a>, addons: &'a Files) -> Self {
        let members = match fleet.file.settings.has_external_datastore() {
            true => Some(Vec::new()),
            false => ask_any(fleet, |report| report.is_in_sync, || Request::Members).await,
        };
        Self { fleet, addons, members, view: ask_any(fleet, serves_api, || Request::View).await }
    }

    /// The member whose data this host has, if it was removed.
    pub fn ousted_member(&self, report: &Report) -> Option<String> {
        self.unlisted(&report.member)
    }

    pub fn unlisted(&self, member: &Option<String>) -> Option<String> {
        let members = self.members.as_ref().filter(|members| !members.is_empty())?;
        member.clone().filter(|own| members.iter().all(|(name, _)| name != own))
    }

    /// It runs, and its Node was deleted. It registers again only when it is restarted.
    pub fn lacks_node(&self, name: &str, report: &Report) -> bool {
        report.is_ready && self.view.as_ref().is_some_and(|view| !view.nodes.contains_key(name))
    }

    pub fn plan_tidying(&self, node: &Node, report: &Report) -> Result<Changes, Cause> {
        let stack = report.record.as_ref().ok_or("it is not installed")?.stack;
        let wanted = render::at_rest(self.fleet.file, node, stack, self.addons);
        Ok(render::plan_changes(&report.files, wanted, |name| !render::is_lasting(name)))
    }

    fn health(&self, name: &str, report: &Report) -> Health {
        let awaits_plugin = self.fleet.file.settings.last("flannel-backend") == Some("none");
        let is_well = match self.view.as_ref().map(|view| view.nodes.get(name).map(|node| node.condition)) {
            // A host with etcd alone is not ready before there is an API.
            None => {
                report.is_ready
                    || (report.is_in_sync && report.record.as_ref().is_some_and(|record| !record.stack.control_plane))
            }
            Some(Some(Condition::Ready)) => report.is_ready,
            Some(Some(Condition::LacksNetwork)) => report.is_ready && awaits_plugin,
            Some(_) => false,
        };
        match (report.is_running, is_well) {
            (false, _) => Health::Down,
            (true, false) => Health::Unwell,
            (true, true) => Health::Well,
        }
    }

    fn sight(&self, Machine { name, link }: &Machine) -> Sight {
        let (session, report) = match link {
            Link::Unreachable => return Sight::Unreachable,
            Link::Unneeded => return Sight::Bare,
            Link::Open(open) => &**open,
        };
        let Some(record) = &report.record else { return Sight::Bare };
        let node = self.fleet.file.node(name);
        let has_settings = |wanted: Files| {
            record.started_with == Some(render::digest(&wanted))
                && render::plan_changes(&report.files, wanted, render::is_lasting).is_empty()
        };
        Sight::Ours(Installation {
            stack: record.stack,
            health: self.health(name, report),
            standing: match (self.ousted_member(report), report.is_in_sync) {
                (Some(_), _) => Standing::Ousted,
                (None, true) => Standing::InSync,
                (None, false) => Standing::Apart,
            },
            is_seeded: report.is_seeded,
            has_our_binary: self.fleet.binaries.is_ours(session.architecture, report.release, &report.digest),
            has_our_settings: !self.lacks_node(name, report)
                && node.is_some_and(|node| has_settings(render::lasting(self.fleet.file, node, record.stack))),
            is_tidy: node.is_some_and(|node| self.plan_tidying(node, report).is_ok_and(|changes| changes.is_empty())),
        })
    }

    fn host(&self, machine: &Machine) -> Host {
        let (name, node) = (&machine.name, self.fleet.file.node(&machine.name));
        let entry = self.view.as_ref().and_then(|view| view.roster.get(name));
        let state = self.view.as_ref().and_then(|view| view.nodes.get(name)).map(|found| NodeState {
            is_marked: node.zip(entry).is_some_and(|(node, entry)| {
                let has_leftovers =
                    found.is_cordoned_by_us || found.is_drained || (found.holds_member && !node.stack.etcd);
                entry.marks == node.marks
                    && found.marks.plan(&entry.marks, &node.marks) == found.marks
                    && !has_leftovers
            }),
            sheds_work: found.marks.is_of_worker() && node.is_some_and(|node| !node.is_worker),
            is_drained: found.is_drained,
        });
        Host {
            name: name.clone(),
            wanted: node.map(|node| node.stack),
            sight: self.sight(machine),
            node: state,
            is_enrolled: node.zip(entry).is_some_and(|(node, entry)| entry.contact == node.contact.public()),
        }
    }

    pub fn world(&self) -> World {
        let is_forgotten = |machine: &&Machine| {
            self.fleet.file.node(&machine.name).is_none()
                && self.view.as_ref().is_some_and(|view| !view.roster.contains_key(&machine.name))
        };
        World {
            hosts: self
                .fleet
                .machines
                .iter()
                .filter(|machine| !is_forgotten(machine))
                .map(|machine| self.host(machine))
                .collect(),
            members: self.members.as_ref().map(|members| members.iter().map(|(_, member)| member.clone()).collect()),
            is_external: self.fleet.file.settings.has_external_datastore(),
            has_api: self.view.is_some(),
            has_existed: self.fleet.kubeconfig.is_some(),
            has_its_addons: check_addons(self.addons, self.view.as_ref().unwrap_or(&View::default())).is_ok(),
            batch: self.fleet.file.strategy.batch,
        }
    }
}
