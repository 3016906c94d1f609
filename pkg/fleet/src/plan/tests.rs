use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::forecast::apply;
use super::*;
use crate::model::{Health, Host, Installation, Member, NodeState, Sight, Standing};

fn stack(roles: &str) -> Stack {
    Stack { etcd: roles.contains('e'), control_plane: roles.contains('c') }
}

/// Edits the file. Each word is a name of one letter, a colon, and the first letters of the roles.
fn want(world: &mut World, file: &str) {
    world.hosts.iter_mut().for_each(|host| host.wanted = None);
    for (name, roles) in file.split(' ').filter_map(|word| word.split_once(':')) {
        if world.host(name).is_none() {
            world.hosts.push(Host {
                name: name.into(),
                wanted: None,
                sight: Sight::Bare,
                node: None,
                is_enrolled: false,
            });
        }
        host(world, name).wanted = Some(stack(roles));
    }
}

fn host<'w>(world: &'w mut World, name: &str) -> &'w mut Host {
    world.hosts.iter_mut().find(|host| host.name == name).unwrap()
}

fn change(world: &mut World, names: &str, change: impl Fn(&mut Installation)) {
    for name in names.split(' ') {
        let Sight::Ours(found) = &mut host(world, name).sight else { panic!("{name} is not installed") };
        change(found);
    }
}

/// Runs the plan, and gives its rounds without the bookkeeping.
fn run(world: &mut World) -> (Vec<String>, Next) {
    let mut rounds = Vec::new();
    loop {
        let Next::Do(actions) = plan(world) else { return (rounds, plan(world)) };
        assert_safe(world, &actions);
        if !matches!(actions[0].task, Task::Enrol | Task::Mark | Task::Tidy | Task::AwaitAddons) {
            rounds.push(format!(
                "{} {}",
                String::from_iter(actions.iter().map(|action| &*action.host)),
                actions[0].title(world)
            ));
        }
        let before = format!("{world:?}");
        actions.iter().for_each(|action| apply(world, action));
        assert!(rounds.len() < 200 && before != format!("{world:?}"), "the plan does not end: {rounds:?} {actions:?}");
    }
}

#[track_caller]
fn assert_plan(world: &mut World, expected: &[&str]) {
    assert_eq!(run(world), (expected.iter().map(|round| round.to_string()).collect(), Next::Rest(Vec::new())));
}

fn empty() -> World {
    World {
        hosts: Vec::new(),
        members: None,
        is_external: false,
        has_api: false,
        has_existed: false,
        has_its_addons: false,
        batch: 2,
    }
}

fn cluster(file: &str) -> World {
    let mut world = empty();
    want(&mut world, file);
    assert_eq!(run(&mut world).1, Next::Rest(Vec::new()));
    world
}

#[test]
fn a_cluster_is_built_from_etcd_up_and_then_left_alone() {
    let mut world = empty();
    want(&mut world, "w:w x:w c:c a:e b:e d:e");
    assert_plan(
        &mut world,
        &[
            "a starting the cluster",
            "b joining etcd",
            "d joining etcd",
            "c joining the control plane",
            "wx joining as a worker",
        ],
    );
    assert_eq!(plan(&world), Next::Rest(Vec::new()));
}

#[test]
fn a_member_is_added_before_the_one_that_it_replaces_is_drained_and_removed() {
    let mut world = cluster("a:ec b:ec c:ec");
    want(&mut world, "b:ec c:ec d:ec");
    assert_plan(
        &mut world,
        &["d joining etcd", "a draining", "a leaving etcd", "a uninstalling", "a deleting its Node"],
    );
}

#[test]
fn roles_move_between_hosts_that_stay() {
    let mut world = cluster("a:ec b:ec c:ec w:w");
    want(&mut world, "a:w b:e c:ec w:ec");
    assert_plan(&mut world, &["w joining etcd", "a leaving etcd", "a changing its roles", "b changing its roles"]);
}

#[test]
fn an_upgrade_takes_servers_singly_and_workers_in_batches_and_stops_at_an_unhealthy_one() {
    let mut world = cluster("c:c a:e w:w x:w y:w");
    change(&mut world, "a c w x y", |found| found.has_our_binary = false);
    let mut hindered = world.clone();
    assert_plan(&mut world, &["a upgrading", "c upgrading", "wx upgrading", "y upgrading"]);
    change(&mut hindered, "x", |found| found.health = Health::Unwell);
    let (rounds, end) = run(&mut hindered);
    assert!(
        rounds == ["a upgrading", "c upgrading"] && format!("{end:?}").contains("x must be healthy first"),
        "{end:?}"
    );
}

#[test]
fn an_unreachable_member_holds_up_etcd_but_no_worker() {
    let mut world = cluster("a:ec b:ec c:ec");
    host(&mut world, "a").sight = Sight::Unreachable;
    want(&mut world, "b:ec c:ec d:ec w:w");
    let (rounds, end) = run(&mut world);
    assert!(rounds == ["w joining as a worker"] && format!("{end:?}").contains("kubectl delete node a"), "{end:?}");
    host(&mut world, "a").node = None;
    world.members.as_mut().unwrap().remove(0);
    assert_plan(&mut world, &["d joining etcd", "a deleting its Node"]);
}

#[test]
fn a_worker_stays_until_the_hosts_that_may_replace_it_have_joined() {
    let mut world = cluster("a:ec w:w");
    want(&mut world, "a:ec x:w");
    host(&mut world, "x").sight = Sight::Unreachable;
    assert_eq!(run(&mut world).0, [""; 0]);
}

#[test]
fn a_host_that_cannot_join_etcd_can_be_taken_out_again() {
    let mut world = cluster("a:ec b:e");
    world.members.as_mut().unwrap().pop();
    host(&mut world, "b").node = None;
    change(&mut world, "b", |found| (found.health, found.standing) = (Health::Unwell, Standing::Apart));
    want(&mut world, "a:ec");
    assert_plan(&mut world, &["b stopping", "b uninstalling", "b deleting its Node"]);
}

#[test]
fn replacing_every_member_is_refused() {
    assert!(matches!(
        plan(&World { is_external: true, members: Some(Vec::new()), ..cluster("a:ec") }),
        Next::Refuse(_)
    ));
    let mut world = cluster("a:e c:c");
    want(&mut world, "b:e c:c");
    assert!(matches!(plan(&world), Next::Refuse(_)));
    world = World { has_existed: true, ..empty() };
    want(&mut world, "b:ec");
    assert!(matches!(plan(&world), Next::Refuse(_)));
}

/// What must hold of every round. It is written from the rules, and shares no code with the planner.
fn assert_safe(world: &World, actions: &[Action]) {
    let members = world.members.clone().unwrap_or_default();
    let voters = Vec::from_iter(members.iter().filter(|member| !member.is_learner).map(|member| &*member.node));
    let in_sync = |name: &str| world.host(name).is_some_and(Host::is_in_sync);
    let all_in_sync = world.members.is_some() && voters.iter().all(|name| in_sync(name));
    let (mut changes, mut stopped) = (0, 0);
    for Action { host, task } in actions {
        let (host, is_listed) = (world.host(host).unwrap(), members.iter().any(|member| member.node == *host));
        let context = || format!("{task:?} for {} in {world:#?}", host.name);
        if host.sight == Sight::Unreachable {
            assert!(*task == Task::Forget && host.node.is_none() && !is_listed, "it is unreachable: {}", context());
        }
        let runs = match *task {
            Task::Found(stack) | Task::Configure(stack) => Some(stack),
            Task::Resume | Task::Upgrade => Some(host.stack()),
            Task::Halt | Task::Wipe | Task::Forget => Some(Stack::default()),
            _ => None,
        };
        if let Task::Found(_) = task {
            let may_hold_one = |host: &Host| {
                host.is(|found| found.is_seeded) || (host.sight == Sight::Unreachable && host.wants(Stack::is_server))
            };
            assert!(!world.hosts.iter().any(may_hold_one), "a second cluster: {}", context());
            continue;
        }
        if matches!(task, Task::Wipe | Task::Forget) {
            assert!(host.wanted.is_none(), "it is in the file: {}", context());
            assert!(
                *task == Task::Forget || host.node.is_none_or(|node| node.is_drained),
                "it is not drained: {}",
                context()
            );
        }
        if runs.is_some_and(|stack| !stack.etcd) && (is_listed || host.stack().etcd) {
            assert!(world.members.is_some() && !is_listed, "a member loses its data: {}", context());
        }
        let is_added = runs.is_some_and(|stack| stack.etcd)
            && !voters.contains(&&*host.name)
            && (world.members.is_some() || !host.stack().etcd);
        if is_added || *task == Task::Dismiss {
            changes += 1;
            assert!(all_in_sync, "a member is behind: {}", context());
        }
        if *task == Task::Dismiss {
            let is_missing = |host: &Host| host.wants(|wanted| wanted.etcd) && !voters.contains(&&*host.name);
            assert!(voters.len() > 1 && !world.hosts.iter().any(is_missing), "additions come first: {}", context());
        }
        stopped += usize::from(runs.is_some() && host.is_in_sync());
    }
    let left = voters.iter().filter(|name| in_sync(name)).count() - stopped;
    // Fewer than three members cannot restart one without a pause.
    let keeps_quorum = stopped == 0 || left > voters.len() / 2 || (voters.len() < 3 && all_in_sync && stopped == 1);
    assert!(keeps_quorum && changes + stopped <= 1, "{actions:?} costs the quorum in {world:#?}");
}

prop_compose! {
    fn any_stack()(etcd in prop::bool::weighted(0.6), control_plane in any::<bool>()) -> Stack {
        Stack { etcd, control_plane }
    }
}

prop_compose! {
    /// A host, and its seat in etcd if it has one.
    fn any_host()(
        (stack, other, edit) in (any_stack(), any_stack(), 0..6_usize),
        (sight, health, seat) in (0..10_usize, 0..10_usize, 0..12),
        flags in prop::array::uniform10(prop::bool::weighted(0.8)),
    ) -> (Host, Option<bool>) {
        let health = [Health::Down, Health::Unwell].get(health).copied().unwrap_or(Health::Well);
        let is_learner = (stack.etcd && seat > 1).then_some(seat == 2);
        let standing = match is_learner {
            Some(false) if health != Health::Down && (flags[0] || flags[1]) => Standing::InSync,
            None if stack.etcd && seat == 0 => Standing::Ousted,
            _ => Standing::Apart,
        };
        let found = Installation { stack, health, standing, is_seeded: stack.is_server(), has_our_binary: flags[2], has_our_settings: flags[3], is_tidy: flags[4] };
        let host = Host {
            name: String::new(),
            wanted: [None, Some(other)].get(edit).copied().unwrap_or(Some(stack)),
            sight: [Sight::Unreachable, Sight::Bare].get(sight).copied().unwrap_or(Sight::Ours(found)),
            node: flags[5].then_some(NodeState { is_marked: flags[6], sheds_work: !flags[7], is_drained: !flags[8] }),
            is_enrolled: flags[9],
        };
        (host, is_learner.filter(|_| sight != 1 || !flags[0]))
    }
}

prop_compose! {
    fn any_world()(all in prop::collection::vec(any_host(), 1..8), has_existed in any::<bool>(), api_is_up in prop::bool::weighted(0.9), batch in 1..4_usize) -> World {
        let mut world = World { has_existed, batch, members: Some(Vec::new()), ..empty() };
        for (name, (host, seat)) in ('a'..).zip(all) {
            world.members.as_mut().unwrap().extend(seat.map(|is_learner| Member { node: name.into(), is_learner }));
            world.hosts.push(Host { name: name.into(), ..host });
        }
        // Only a member that is in sync can tell of the others.
        world.members.take_if(|_| !world.hosts.iter().any(Host::is_in_sync));
        world.has_api = api_is_up && world.has_quorum() && world.hosts.iter().any(|host| host.stack().control_plane && host.is_well());
        if !world.has_api {
            world.hosts.iter_mut().for_each(|host| (host.node, host.is_enrolled) = (None, false));
        }
        world
    }
}

fn any_file() -> impl Strategy<Value = String> {
    let roles = prop::sample::select(&["", ":w", ":e", ":c", ":ec"][..]);
    let file = prop::collection::vec(roles, 6)
        .prop_map(|all| String::from_iter(('p'..).zip(all).map(|(name, roles)| format!("{name}{roles} "))));
    file.prop_filter("it must be valid", |file| file.contains('e') && file.contains('c'))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_plan_from_any_state_costs_the_quorum_or_removes_an_unreachable_host(mut world in any_world()) {
        run(&mut world);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_healthy_cluster_follows_any_edit_that_keeps_a_member(before in any_file(), after in any_file(), is_old in any::<bool>()) {
        let mut world = cluster(&before);
        for name in Vec::from_iter(world.hosts.iter().map(|host| host.name.clone())) {
            change(&mut world, &name, |found| found.has_our_binary = !is_old);
        }
        want(&mut world, &after);
        let keeps_one = world.hosts.iter().any(|host| host.stack().etcd && host.wants(|wanted| wanted.etcd));
        let end = run(&mut world).1;
        prop_assert_eq!(matches!(end, Next::Refuse(_)), !keeps_one);
        let is_done = |host: &Host| host.is(|found| host.wanted == Some(found.stack) && found.has_our_binary && found.stack.etcd == world.is_voter(host));
        prop_assert!(!keeps_one || (end == Next::Rest(Vec::new()) && world.hosts.iter().all(is_done)), "{:?} {:#?}", end, world);
    }
}
