//! The whole plan, on the assumption that each action works.

use super::{Action, Next, Task, plan};
use crate::model::{Health, Installation, Member, NodeState, Sight, Stack, Standing, World};

/// No host needs this many actions.
const ROUNDS_PER_HOST: usize = 20;

fn configure(world: &mut World, index: usize, stack: Stack) {
    let host = &mut world.hosts[index];
    host.sight = Sight::Ours(Installation {
        stack,
        health: Health::Well,
        standing: if stack.etcd { Standing::InSync } else { Standing::Apart },
        is_seeded: stack.is_server(),
        has_our_binary: host.found().is_none_or(|found| found.has_our_binary),
        has_our_settings: true,
        is_tidy: false,
    });
    let voter = |node: &String| Member { node: node.clone(), is_learner: false };
    match &mut world.members {
        Some(members) if stack.etcd => {
            members.retain(|member| member.node != host.name && !member.node.is_empty());
            members.push(voter(&host.name));
        }
        Some(_) => {}
        None => {
            world.members =
                Some(world.hosts.iter().filter(|host| host.stack().etcd).map(|host| voter(&host.name)).collect())
        }
    }
    world.has_api |= stack.control_plane;
    for host in world.hosts.iter_mut().filter(|host| world.has_api && host.is_well()) {
        host.node.get_or_insert(NodeState { is_marked: false, sheds_work: false, is_drained: false });
    }
}

/// The world as a successful action leaves it.
pub fn apply(world: &mut World, Action { host: name, task }: &Action) {
    let Some(index) = world.hosts.iter().position(|host| host.name == *name) else { return };
    let host = &mut world.hosts[index];
    match (*task, &mut host.sight) {
        (Task::Found(stack) | Task::Configure(stack), _) => configure(world, index, stack),
        (Task::Resume, &mut Sight::Ours(found)) => configure(world, index, found.stack),
        (Task::Upgrade, Sight::Ours(found)) => found.has_our_binary = true,
        (Task::Halt, Sight::Ours(found)) => found.health = Health::Down,
        (Task::Tidy, Sight::Ours(found)) => found.is_tidy = true,
        (Task::Enrol, _) => host.is_enrolled = true,
        (Task::Mark, _) => host.node = Some(NodeState { is_marked: true, sheds_work: false, is_drained: false }),
        (Task::Drain, _) => host.node.iter_mut().for_each(|node| node.is_drained = true),
        (Task::Dismiss, sight) => {
            if let Sight::Ours(found) = sight {
                (found.standing, found.health) = (Standing::Ousted, Health::Down);
            }
            world.members.iter_mut().for_each(|members| members.retain(|member| member.node != *name));
        }
        (Task::Wipe, sight) => *sight = Sight::Bare,
        (Task::Forget, _) => _ = world.hosts.remove(index),
        (Task::AwaitAddons, _) => world.has_its_addons = true,
        (Task::Resume | Task::Halt | Task::Upgrade | Task::Tidy, _) => {}
    }
}

/// Each action with its title, and how the run would end.
pub fn forecast(mut world: World) -> (Vec<(Action, &'static str)>, Next) {
    let mut all = Vec::new();
    for _ in 0..ROUNDS_PER_HOST * world.hosts.len() {
        let Next::Do(actions) = plan(&world) else { break };
        all.extend(actions.iter().map(|action| (action.clone(), action.title(&world))));
        actions.iter().for_each(|action| apply(&mut world, action));
    }
    (all, plan(&world))
}
