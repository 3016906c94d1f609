//! What must survive when the server or its components end.

use anyhow::{Result, ensure};

use super::dns::DNS_SERVER;
use super::{GREETING, apply, container_id, fetch_from_client, field, wait_until_ready};
use crate::{IMAGE, Machine, ProcessInfo, Server, assert_refused, pod, wait_for, wait_until};

const COMPONENTS: [&str; 5] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];
const IMPORTED: &str = "imported an image archive";

fn imports(server: &Server, archive: &str) -> usize {
    server.log().lines().filter(|line| line.contains(IMPORTED) && line.contains(archive)).count()
}

pub(super) fn archives_are_imported_once_and_pinned(server: &mut Server) {
    let machine = server.machine;
    machine.run(
        "images=/var/lib/coracle/agent/images; cd \"$(mktemp -d)\"
         tar -xf $images/busybox.tar; sed -i s/:example/:late/ manifest.json
         tar -cf /var/lib/late.tar ./*; mv /var/lib/late.tar $images",
    );
    server.wait_for_log("late.tar");
    for image in [IMAGE, &IMAGE.replace(":example", ":late")] {
        wait_for(&format!("{image} to be pinned"), || {
            let found = machine.command(&format!("coracle crictl inspecti -o json {image}")).json()?;
            ensure!(found["status"]["pinned"] == true, "{}", found["status"]);
            Ok(())
        });
    }
    assert_eq!((imports(server, "busybox.tar"), imports(server, "late.tar")), (1, 1));
}

pub(super) fn a_second_server_is_refused(server: &mut Server) {
    let machine = server.machine;
    let before = components(machine);
    // On other ports, so that it is the data dir that stands in its way.
    assert_refused(machine, "coracle server --https-listen-port 7443", &["/var/lib/coracle"]);
    assert_eq!(components(machine), before);
}

pub(super) fn killed_components_come_back(server: &mut Server) {
    let machine = server.machine;
    let before = Workload::observe_now(machine);
    let bystander = machine.find("kube-scheduler");
    for name in ["kube-apiserver", "containerd", DNS_SERVER] {
        let old = machine.find_one(name).expect("there is nothing to kill");
        machine.run(&format!("kill -KILL {}", old.pid));
        wait_for(&format!("a new {name}"), || {
            ensure!(machine.find_one(name)?.pid != old.pid, "the old one is still there");
            Ok(())
        });
    }
    before.assert_intact(machine);
    assert_eq!(machine.find("kube-scheduler"), bystander);
}

pub(super) fn pods_outlive_a_stopped_server(server: &mut Server) {
    pods_outlive(server, |server| {
        server.stop();
        assert_eq!(components(server.machine), [], "the server left these running");
    });
}

pub(super) fn pods_outlive_a_killed_server(server: &mut Server) {
    pods_outlive(server, |server| server.kill());
}

fn pods_outlive(server: &mut Server, end: fn(&mut Server)) {
    let machine = server.machine;
    let (before, old_components) = (Workload::observe_now(machine), components(machine));
    let hello = field(machine, "service hello", ".spec.clusterIP");
    let inspect = "coracle crictl inspect -o go-template --template '{{.info.pid}}'";
    let client = machine.run(&format!("{inspect} {}", container_id(machine, "client")));

    end(server);
    // There is no API to exec through.
    let in_client = |command| machine.command(&format!("nsenter --target {client} --net --mount {command}")).attempt();
    wait_until(&hello, || in_client("/bin/nslookup -type=a hello.default.svc.cluster.local"));
    wait_until(GREETING, || in_client("/bin/timeout 5 /bin/wget -q -O - http://hello"));

    *server = Server::start(machine, "");
    before.assert_intact(machine);
    for name in COMPONENTS.into_iter().chain(["containerd", DNS_SERVER]) {
        let process = wait_for(name, || machine.find_one(name));
        assert!(!old_components.contains(&process), "{process:?} is left from the last server");
    }
    assert_eq!(imports(server, ""), 0, "an archive was imported again");
}

fn components(machine: &dyn Machine) -> Vec<ProcessInfo> {
    let mut all = machine.processes();
    all.retain(|process| COMPONENTS.iter().any(|name| process.command.split(' ').next() == Some(name)));
    all
}

/// What identifies the applications, from the API down to the kernel.
#[derive(Debug, PartialEq)]
struct Workload {
    /// Names, UIDs, container ids and restart counts.
    objects: String,
    /// The id, pid and state of each container and sandbox.
    tasks: Vec<String>,
}

impl Workload {
    fn observe(machine: &dyn Machine) -> Result<Self> {
        let columns = "NAME:.metadata.name,UID:.metadata.uid,\
                       ID:.status.containerStatuses[*].containerID,RESTARTS:.status.containerStatuses[*].restartCount";
        let objects =
            machine.kubectl(&format!("get deployments,services,configmaps,pods -o 'custom-columns={columns}'"));
        let tasks = machine.command("coracle ctr --namespace k8s.io tasks list | grep RUNNING | sort").attempt()?;
        Ok(Self { objects: objects.attempt()?, tasks: tasks.lines().map(str::to_owned).collect() })
    }

    /// Once only `hello`, `client` and `db` run, each with its sandbox.
    fn observe_now(machine: &dyn Machine) -> Self {
        wait_for("the workload to settle", || {
            let found = Self::observe(machine)?;
            ensure!(found.tasks.len() == 6, "{found:#?}");
            Ok(found)
        })
    }

    /// A new pod is run first. Until the kubelet has shown that it is at work, no change would prove nothing.
    fn assert_intact(&self, machine: &dyn Machine) {
        apply(machine, &[pod("newcomer", "trap exit TERM; sleep 86400 & wait")]);
        wait_until_ready(machine, "newcomer");
        machine.kubectl("delete pod newcomer").run();
        wait_until(GREETING, || fetch_from_client(machine, "http://hello"));
        assert_eq!(Self::observe_now(machine), *self);
    }
}
