//! The stages of a plan, and what each waits for.

use super::{Action, Next, Task};
use crate::model::{Health, Host, Sight, Stack, Standing, World};

fn action(host: &Host, task: Task) -> Action {
    Action { host: host.name.clone(), task }
}

fn names<'w>(hosts: impl IntoIterator<Item = &'w Host>) -> Option<String> {
    Some(Vec::from_iter(hosts.into_iter().map(|host| &*host.name)).join(", ")).filter(|names| !names.is_empty())
}

/// For a world with no cluster in it, or none that the file could be reached from.
pub fn plan_start(world: &World) -> Option<Next> {
    let refuse =
        |how: &str| Some(Next::Refuse(format!("the file replaces every {how} at once, which would lose the cluster")));
    let hosts = || world.hosts.iter();
    if hosts().any(|host| host.is(|found| found.is_seeded)) {
        if world.is_external && hosts().any(|host| host.stack().etcd) {
            return refuse("etcd host with an external datastore");
        }
        let stays = |host: &Host| host.wants(|wanted| wanted.etcd) && world.is_voter(host);
        if !world.is_external && world.has_quorum() && !hosts().any(stays) {
            return refuse("etcd host");
        }
        return None;
    }
    if let Some(silent) = names(hosts().filter(|host| host.wants(Stack::is_server) && host.sight == Sight::Unreachable))
    {
        return Some(Next::Rest(vec![format!(
            "no cluster is started while {silent} cannot be reached, as one may be there"
        )]));
    }
    if world.has_existed || hosts().any(|host| host.is(|found| !found.stack.is_server())) {
        return refuse("server");
    }
    // One that an earlier run began on may be making its keys at this moment.
    let begun = hosts().find(|host| host.found().is_some());
    let can_found =
        |host: &&Host| host.wants(|wanted| if world.is_external { wanted.control_plane } else { wanted.etcd });
    let founder = begun.or(hosts().filter(can_found).min_by_key(|host| !host.wants(|wanted| wanted.control_plane)));
    match founder.filter(can_found).and_then(|host| Some(action(host, Task::Found(host.wanted?)))) {
        Some(action) => Some(Next::Do(vec![action])),
        None => refuse("etcd host"),
    }
}

pub struct Planner<'w> {
    pub world: &'w World,
    /// Why work is left undone.
    pub held: Vec<String>,
}

impl<'w> Planner<'w> {
    fn hosts(&self, test: impl Fn(&Host) -> bool) -> Vec<&'w Host> {
        self.world.hosts.iter().filter(|host| test(host)).collect()
    }

    fn each(&self, task: Task, test: impl Fn(&Host) -> bool) -> Vec<Action> {
        self.hosts(test).into_iter().map(|host| action(host, task)).collect()
    }

    /// The action, unless there is an obstacle.
    fn unless(&mut self, obstacle: Option<String>, action: Action) -> Vec<Action> {
        let Some(obstacle) = obstacle else { return vec![action] };
        self.held.push(format!("{}: not {}, since {obstacle}", action.host, action.title(self.world)));
        Vec::new()
    }

    fn no_quorum(&self) -> Option<String> {
        (!self.world.has_quorum()).then(|| "etcd has no quorum".to_owned())
    }

    fn no_api(&self) -> Option<String> {
        (!self.world.has_api).then(|| "no API server answers".to_owned())
    }

    fn out_of_sync(&self, counts_learners: bool) -> Option<String> {
        let members = self.world.members.iter().flatten().filter(|member| counts_learners || !member.is_learner);
        let behind = members
            .into_iter()
            .find(|member| member.is_learner || !self.world.host(&member.node).is_some_and(Host::is_in_sync));
        self.no_quorum().or(behind.map(|member| match &*member.node {
            "" => "etcd has a learner that never started, which it gives up after 5 minutes".to_owned(),
            node => format!("the etcd member {node} is not seen to be in sync; mend it, or if it is gone for good, run `kubectl delete node {node}`"),
        }))
    }

    /// Among the servers that are to stay, or may be such.
    fn unwell_server(&self, beside: &Host) -> Option<String> {
        let is_unwell = |host: &Host| match host.sight {
            Sight::Unreachable => true,
            Sight::Ours(found) => found.stack.is_server() && found.standing != Standing::Ousted && !host.is_well(),
            Sight::Bare => false,
        };
        let unwell = self.hosts(|host| host.name != beside.name && host.wants(Stack::is_server) && is_unwell(host));
        names(unwell).map(|names| format!("{names} must be healthy first"))
    }

    /// A server refuses an agent that is newer than itself, and etcd a member that is.
    fn old_server(&self) -> Option<String> {
        let old =
            self.hosts(|host| host.wanted.is_some() && self.serves(host) && host.is(|found| !found.has_our_binary));
        names(old).map(|names| format!("{names} must be upgraded first"))
    }

    fn serves(&self, host: &Host) -> bool {
        host.is(|found| found.stack.is_server() && found.standing != Standing::Ousted)
    }

    /// A machine that was installed anew has lost the password to its name.
    fn name_in_use(&self, host: &Host) -> Option<String> {
        let is_taken = host.sight == Sight::Bare && (host.node.is_some() || self.world.member(host).is_some());
        is_taken.then(|| {
            format!("another installation has its name; if that is gone, run `kubectl delete node {}`", host.name)
        })
    }

    /// What keeps a running server from being restarted. One that is unwell waits for no other's health.
    fn restart_obstacle(&self, host: &Host) -> Option<String> {
        let sync = || self.out_of_sync(true).filter(|_| host.is_in_sync() || self.world.member(host).is_some());
        self.no_quorum()
            .or_else(sync)
            .or(self.unwell_server(host).filter(|_| host.is_well() && host.stack().is_server()))
    }

    /// It began to join, is no longer meant to, and has no seat.
    fn is_recalled(&self, host: &Host) -> bool {
        !host.wants(|wanted| wanted.etcd) && self.world.member(host).is_none()
    }

    fn is_joining(&self, host: &Host) -> bool {
        let has_stopped = self.is_recalled(host) && host.is(|found| found.health == Health::Down);
        !has_stopped
            && self.world.has_quorum()
            && !self.world.is_voter(host)
            && host.is(|found| found.stack.etcd && found.standing != Standing::Ousted)
    }

    fn start(host: &Host) -> Action {
        action(host, if host.wanted.is_some() { Task::Configure(host.stack()) } else { Task::Resume })
    }

    /// Starts what is down, or cannot come up with the settings that it has: etcd, then the API, and then the rest.
    pub fn repair(&mut self) -> Vec<Action> {
        let is_broken = |host: &Host| {
            let is_misset =
                host.wanted.is_some() && host.is(|found| found.health == Health::Unwell && !found.has_our_settings);
            (is_misset && !host.is_in_sync()) || host.is(|found| found.health == Health::Down)
        };
        let is_member = |host: &Host| host.stack().etcd && (!self.world.has_quorum() || self.world.is_voter(host));
        let keeps_api =
            |host: &Host| host.wanted.is_some() && host.stack() == Stack { etcd: false, control_plane: true };
        let keeps_agent = |host: &Host| host.wants(|wanted| !wanted.is_server()) && !host.stack().is_server();
        let rounds = [
            self.hosts(is_member),
            self.hosts(|host| self.world.has_quorum() && keeps_api(host)),
            self.hosts(|host| self.world.has_api && keeps_agent(host)),
        ];
        let actions =
            rounds.map(|hosts| Vec::from_iter(hosts.into_iter().filter(|host| is_broken(host)).map(Self::start)));
        actions.into_iter().find(|actions| !actions.is_empty()).unwrap_or_default()
    }

    /// One that has a seat finishes even if it is no longer wanted, since it may get its vote at any moment.
    pub fn finish_join(&mut self) -> Vec<Action> {
        let joining = self.hosts(|host| self.is_joining(host));
        let Some(host) = joining.into_iter().max_by_key(|host| self.world.member(host).is_some()) else {
            return Vec::new();
        };
        if self.is_recalled(host) {
            return vec![action(host, Task::Halt)];
        }
        self.unless(self.out_of_sync(false), Self::start(host))
    }

    pub fn enrol(&mut self) -> Vec<Action> {
        let is_due = |host: &Host| host.wanted.is_some() && !host.is_enrolled && host.sight != Sight::Unreachable;
        self.each(Task::Enrol, |host| self.world.has_api && is_due(host) && self.name_in_use(host).is_none())
    }

    fn refresh(host: &Host) -> Option<Task> {
        let found = host.found().filter(|found| host.wanted.is_some() && found.health != Health::Down)?;
        let is_misset = host.wanted == Some(found.stack) && !found.has_our_settings;
        (!found.has_our_binary).then_some(Task::Upgrade).or(is_misset.then_some(Task::Configure(found.stack)))
    }

    pub fn refresh_server(&mut self) -> Vec<Action> {
        let due = self.hosts(|host| self.serves(host) && !self.is_joining(host) && Self::refresh(host).is_some());
        let first = due.into_iter().min_by_key(|host| (host.is_well(), host.stack().control_plane));
        let Some((host, task)) = first.and_then(|host| Some((host, Self::refresh(host)?))) else { return Vec::new() };
        self.unless(self.restart_obstacle(host), action(host, task))
    }

    /// Gives a host the roles that it lacks, and takes none away.
    fn promote(&mut self, host: &Host, adds: Stack, obstacle: Option<String>) -> Vec<Action> {
        let obstacle = self.name_in_use(host).or(self.old_server()).or(obstacle);
        if !host.stack().is_server() && Self::refresh(host) == Some(Task::Upgrade) {
            return self.unless(obstacle, action(host, Task::Upgrade));
        }
        let (has, wanted) = (host.stack(), host.wanted.unwrap_or_default());
        let etcd = adds.etcd || self.world.is_voter(host);
        let stack = Stack { etcd, control_plane: has.control_plane || wanted.control_plane };
        self.unless(obstacle, action(host, Task::Configure(stack)))
    }

    pub fn add_member(&mut self) -> Vec<Action> {
        let lacking = self.hosts(|host| {
            host.wants(|wanted| wanted.etcd) && !self.world.is_voter(host) && host.sight != Sight::Unreachable
        });
        let is_busy = self.world.hosts.iter().any(|host| self.is_joining(host));
        let Some(host) = lacking.into_iter().find(|_| self.world.has_quorum() && !is_busy) else { return Vec::new() };
        let restart = self.unwell_server(host).filter(|_| host.is_well() && host.stack().control_plane);
        self.promote(host, Stack { etcd: true, control_plane: false }, self.out_of_sync(true).or(restart))
    }

    pub fn add_control_plane(&mut self) -> Vec<Action> {
        let is_ready =
            |host: &Host| !self.is_joining(host) && host.wants(|wanted| !wanted.etcd || self.world.is_voter(host));
        let lacks = |host: &Host| {
            host.wants(|wanted| wanted.control_plane) && !(host.stack().control_plane && self.serves(host))
        };
        for host in self.hosts(|host| lacks(host) && is_ready(host) && host.sight != Sight::Unreachable) {
            let actions = self.promote(host, Stack { etcd: false, control_plane: true }, self.restart_obstacle(host));
            if !actions.is_empty() {
                return actions;
            }
        }
        Vec::new()
    }

    pub fn add_workers(&mut self) -> Vec<Action> {
        let new = self.hosts(|host| host.wanted == Some(Stack::default()) && host.sight == Sight::Bare);
        let join = |host: &Host| {
            let obstacle = self.name_in_use(host).or(self.no_api()).or(self.old_server());
            self.unless(obstacle, action(host, Task::Configure(Stack::default())))
        };
        new.into_iter().flat_map(join).collect()
    }

    pub fn mark(&mut self) -> Vec<Action> {
        let is_due =
            |host: &Host| host.node.is_some_and(|node| !node.is_marked && (!node.sheds_work || node.is_drained));
        self.each(Task::Mark, |host| is_due(host) && host.is(|found| host.wanted == Some(found.stack)))
    }

    fn leaves_etcd(&self, host: &Host) -> bool {
        self.world.member(host).is_some() && !host.wants(|wanted| wanted.etcd)
    }

    /// Additions come first, and all that is to replace a server must work.
    fn removal_obstacle(&self, host: &Host) -> Option<String> {
        if !self.serves(host) && !self.leaves_etcd(host) {
            let is_awaited = |other: &Host| other.wanted.is_some() && other.found().is_none() && other.node.is_none();
            return self.no_api().or(names(self.hosts(is_awaited)).map(|names| format!("{names} must join first")));
        }
        let is_incomplete = |other: &Host| {
            let lacks_api =
                other.wants(|wanted| wanted.control_plane) && !(other.stack().control_plane && self.serves(other));
            other.name != host.name && (lacks_api || (other.wants(|wanted| wanted.etcd) && !self.world.is_voter(other)))
        };
        let incomplete = names(self.hosts(|other| is_incomplete(other) || self.is_joining(other)));
        let sync = self.out_of_sync(true).filter(|_| self.world.member(host).is_some());
        self.no_api()
            .or(self.no_quorum())
            .or(sync)
            .or(incomplete.map(|names| format!("{names} must join first")))
            .or(self.unwell_server(host))
    }

    /// The first of these hosts that nothing holds up.
    fn first_removal(&mut self, hosts: Vec<&'w Host>, task: impl Fn(&Host) -> Task) -> Vec<Action> {
        let attempts = hosts.into_iter().map(|host| self.unless(self.removal_obstacle(host), action(host, task(host))));
        attempts.into_iter().find(|actions| !actions.is_empty()).unwrap_or_default()
    }

    fn needs_drain(host: &Host) -> bool {
        host.found().is_some()
            && host.node.is_some_and(|node| !node.is_drained && (host.wanted.is_none() || node.sheds_work))
    }

    pub fn drain(&mut self) -> Vec<Action> {
        self.first_removal(self.hosts(Self::needs_drain), |_| Task::Drain)
    }

    pub fn dismiss(&mut self) -> Vec<Action> {
        let leaving =
            self.hosts(|host| self.leaves_etcd(host) && host.sight != Sight::Unreachable && !Self::needs_drain(host));
        // The last one's loss of its vote is finished first, so that a host is without a role for as short as can be.
        let is_pending = self
            .world
            .hosts
            .iter()
            .any(|host| host.wanted.is_some() && host.is(|found| found.standing == Standing::Ousted));
        self.first_removal(if is_pending && self.world.has_api { Vec::new() } else { leaving }, |_| Task::Dismiss)
    }

    /// Takes roles from a host that stays.
    pub fn demote(&mut self) -> Vec<Action> {
        let has_more = |host: &Host| {
            let (has, wanted) = (host.stack(), host.wanted.unwrap_or_default());
            (has.etcd && !wanted.etcd) || (has.control_plane && !wanted.control_plane)
        };
        let is_settled = |host: &Host| {
            self.world.has_quorum()
                && !self.is_joining(host)
                && host.wants(|wanted| wanted.etcd == self.world.member(host).is_some())
        };
        self.first_removal(self.hosts(|host| has_more(host) && is_settled(host)), |host| {
            Task::Configure(host.wanted.unwrap_or_default())
        })
    }

    pub fn depart(&mut self) -> Vec<Action> {
        let out = self.hosts(|host| {
            host.wanted.is_none()
                && self.world.has_quorum()
                && self.world.member(host).is_none()
                && !self.is_joining(host)
        });
        // Of one that cannot be reached, only the address is forgotten, once the user has deleted its Node.
        let is_gone =
            |host: &Host| host.sight == Sight::Bare || (host.sight == Sight::Unreachable && host.node.is_none());
        let forget = Vec::from_iter(
            out.iter().filter(|host| self.world.has_api && is_gone(host)).map(|host| action(host, Task::Forget)),
        );
        let installed = out.into_iter().filter(|host| host.found().is_some() && !Self::needs_drain(host)).collect();
        if forget.is_empty() { self.first_removal(installed, |_| Task::Wipe) } else { forget }
    }

    pub fn refresh_workers(&mut self) -> Vec<Action> {
        let workers = self.hosts(|host| host.wanted == Some(Stack::default()) && !host.stack().is_server());
        let due = Vec::from_iter(workers.iter().filter_map(|host| Some((*host, action(host, Self::refresh(host)?)))));
        let Some((first, first_action)) = due.first() else { return Vec::new() };
        let leaving = names(self.hosts(|host| host.wanted.is_none() && self.serves(host)));
        let behind = names(self.hosts(|host| self.serves(host) && Self::refresh(host).is_some()));
        let away = workers.iter().filter(|host| host.sight == Sight::Unreachable).count();
        let obstacle = (self.no_api().or(self.old_server()).or(self.unwell_server(first)))
            .or(behind.map(|names| format!("{names} must restart first")))
            .or(leaving.map(|names| format!("{names} must leave first")))
            .or(names(workers.iter().copied().filter(|host| host.found().is_some() && !host.is_well()))
                .map(|names| format!("{names} must be healthy first")))
            .or((away >= self.world.batch)
                .then(|| "too many workers cannot be reached; raise max_unavailable_worker".to_owned()));
        match obstacle {
            Some(_) => self.unless(obstacle, first_action.clone()),
            None => due.into_iter().map(|(_, action)| action).take(self.world.batch - away).collect(),
        }
    }

    pub fn tidy(&mut self) -> Vec<Action> {
        self.each(Task::Tidy, |host| {
            self.world.has_api && host.is_well() && host.is(|found| host.wanted == Some(found.stack) && !found.is_tidy)
        })
    }

    pub fn await_addons(&mut self) -> Vec<Action> {
        let deploys = |host: &Host| {
            host.is_well()
                && host.is(|found| found.is_tidy && found.stack.control_plane && host.wanted == Some(found.stack))
        };
        let mut actions =
            self.each(Task::AwaitAddons, |host| self.world.has_api && !self.world.has_its_addons && deploys(host));
        actions.truncate(1);
        actions
    }

    /// All that is not as the file says.
    pub fn conclude(mut self) -> Vec<String> {
        self.held.extend(self.no_quorum().or(self.no_api()));
        for host in &self.world.hosts {
            let name = &host.name;
            self.held.extend(match (host.sight, host.wanted) {
                (Sight::Unreachable, Some(_)) => Some(format!("{name} cannot be reached, and is left as it is")),
                (Sight::Unreachable, None) => Some(format!(
                    "{name} has left the file, but cannot be reached, so it stays; if it is gone for good, run `kubectl delete node {name}`"
                )),
                (Sight::Ours(_), Some(_)) if !host.is_well() => Some(format!("{name} is not healthy; run `coracle status` there")),
                _ => None,
            });
        }
        self.held
    }
}
