//! Changes of roles and settings, each made by runs that are killed at every step.

use coracle_tests::{Lan, Machine, wait_until};

use super::{Workstation, members};

/// Kills `up` as soon as it announces a step that no earlier run has, and fails only if a run ends badly by itself.
const KILL_AT_EACH_STEP: &str = r#"
rm -f seen pipe; touch seen; mkfifo pipe
for ((run = 0; run < 60; run++)); do
  coracle up >pipe 2>&1 &
  is_killed=
  while read -r line; do
    if [[ $line =~ ^[abc]:\  && ! $line =~ warning|failed|connecting$ ]] && ! grep -qxF "$line" seen; then
      echo "$line" | tee -a seen
      if kill -9 $!; then is_killed=1; fi
      break
    fi
    echo "  $line"
  done <pipe
  if wait $! 2>/dev/null; then exit; elif [ -z "$is_killed" ]; then exit 1; fi
done
exit 1
"#;

fn file(roles: [&str; 2], rest: &str) -> String {
    let nodes = ["a", "b"].into_iter().zip(11..).zip(roles).filter(|(_, roles)| !roles.is_empty());
    let entry = |((name, number), roles)| {
        format!("- {{address: 198.51.100.{number}, hostname_override: {name}, role: [{roles}]}}\n")
    };
    format!("nodes:\n{}{rest}", String::from_iter(nodes.map(entry)))
}

#[test]
#[ignore = "it is long: run scripts/test-soak"]
fn a_run_that_is_killed_at_any_step_is_finished_by_the_next() {
    let lan = Lan::boot();
    let desk = Workstation::boot(&lan);
    let (a, b) = (desk.target("a", 11), desk.target("b", 12));
    desk.host.write("/root/kill.sh", KILL_AT_EACH_STEP);
    let converge = |roles, rest, steps: &[&str], nodes: &str| {
        desk.write(&file(roles, rest));
        desk.run("bash kill.sh");
        let seen = desk.host.run("cat seen");
        assert!(steps.iter().all(|step| seen.contains(step)), "it was killed only at these:\n{seen}");
        desk.assert_is_up_to_date();
        assert_eq!(desk.nodes(), nodes);
    };

    let addon = "addons: '{apiVersion: v1, kind: ConfigMap, metadata: {name: kept}}'";
    let steps = ["uploading", "a: starting the cluster: waiting", "b: joining the control plane: installing", "labels"];
    converge(["etcd", "controlplane"], addon, &steps, "a Ready etcd\nb Ready control-plane,controlplane");
    let taints = |name: &str| desk.kubectl(&format!("get node {name} -o jsonpath='{{.spec.taints[*].effect}}'"));
    assert_eq!([taints("a"), taints("b")], ["NoExecute", "NoSchedule"]);

    eprintln!("-- etcd moves to the other host, and the first becomes an agent");
    converge(
        ["etcd", "controlplane, etcd"],
        "",
        &["b: joining etcd: installing"],
        "a Ready etcd\nb Ready control-plane,controlplane,etcd",
    );
    let steps = ["a: leaving etcd", "a: changing its roles"];
    converge(["worker", "controlplane, etcd"], "", &steps, "a Ready worker\nb Ready control-plane,controlplane,etcd");
    assert_eq!((members(&b), taints("a")), ("b voter well".into(), String::new()));
    a.host.run("test ! -e /var/lib/coracle/server; test ! -e /etc/coracle/kubeconfig.yaml");

    eprintln!("-- the agent becomes a server, and then leaves during an upgrade");
    converge(
        ["controlplane", "controlplane, etcd, worker"],
        "",
        &["a: draining"],
        "a Ready control-plane,controlplane\nb Ready control-plane,controlplane,etcd,worker",
    );
    coracle_tests::release::write_successor(&desk.host, "/opt/next");
    desk.host.run("mv /opt/next /usr/local/bin/coracle");
    converge(
        ["", "controlplane, etcd, worker"],
        "",
        &["b: upgrading", "a: uninstalling"],
        "b Ready control-plane,controlplane,etcd,worker",
    );
    a.assert_clean();
    wait_until("kept", || b.host.kubectl("get configmaps").attempt());
}
