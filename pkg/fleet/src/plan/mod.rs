//! Decides what to do next. It is a pure function of the [`World`].
//!
//! The first stage that has work gives it. One that has work but may not do it says why, and the later ones go on.

mod forecast;
mod stages;
#[cfg(test)]
mod tests;

pub use forecast::forecast;

use self::stages::Planner;
use crate::model::{Stack, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// Starts a new cluster.
    Found(Stack),
    /// Gives a host these roles and the file's settings, and has it run with them.
    Configure(Stack),
    /// Starts a host that has left the file, since its member must be in sync to be removed.
    Resume,
    /// Stops a host that is trying to join etcd, and is no longer meant to.
    Halt,
    Upgrade,
    Enrol,
    Mark,
    Drain,
    /// Removes its etcd member.
    Dismiss,
    Wipe,
    /// Deletes what the cluster has of a host that is gone.
    Forget,
    Tidy,
    AwaitAddons,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Action {
    pub host: String,
    pub task: Task,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// They are for different hosts, and may run at once.
    Do(Vec<Action>),
    /// Nothing can be done. What is left undone comes with its cause and its remedy.
    Rest(Vec<String>),
    Refuse(String),
}

pub fn plan(world: &World) -> Next {
    if let Some(next) = stages::plan_start(world) {
        return next;
    }
    let mut planner = Planner { world, held: Vec::new() };
    let stages = [
        Planner::repair,
        Planner::finish_join,
        Planner::enrol,
        Planner::refresh_server,
        Planner::add_member,
        Planner::add_control_plane,
        Planner::add_workers,
        Planner::mark,
        Planner::drain,
        Planner::dismiss,
        Planner::demote,
        Planner::depart,
        Planner::refresh_workers,
        Planner::tidy,
        Planner::await_addons,
    ];
    match stages.iter().map(|stage| stage(&mut planner)).find(|actions| !actions.is_empty()) {
        Some(actions) => Next::Do(actions),
        None => Next::Rest(planner.conclude()),
    }
}

impl Action {
    /// What it is called while it runs, in this world.
    pub fn title(&self, world: &World) -> &'static str {
        let host = world.host(&self.host);
        let (found, is_voter) = (host.and_then(|host| host.found()), host.is_some_and(|host| world.is_voter(host)));
        match (self.task, found.map(|found| found.stack)) {
            (Task::Found(_), _) => "starting the cluster",
            (Task::Configure(stack), _) if stack.etcd && !is_voter && world.has_quorum() => "joining etcd",
            (Task::Configure(stack), None) if stack.control_plane => "joining the control plane",
            (Task::Configure(_), None) => "joining as a worker",
            (Task::Configure(stack), Some(before)) if stack != before => "changing its roles",
            _ if matches!(self.task, Task::Configure(_)) && host.is_some_and(|host| host.is_well()) => "restarting",
            (Task::Configure(_) | Task::Resume, _) => "starting",
            (Task::Halt, _) => "stopping",
            (Task::Upgrade, _) => "upgrading",
            (Task::Enrol, _) => "recording its address",
            (Task::Mark, _) => "setting its labels and taints",
            (Task::Drain, _) => "draining",
            (Task::Dismiss, _) => "leaving etcd",
            (Task::Wipe, _) => "uninstalling",
            (Task::Forget, _) => "deleting its Node",
            (Task::Tidy, _) => "updating its files",
            (Task::AwaitAddons, _) => "waiting for the add-ons",
        }
    }
}
