//! Clusters of several hosts on a [`Lan`].

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::{Lan, Machine, Service, Signal, pod, wait_for};

pub const SERVER_DIR: &str = "/var/lib/coracle/server";

pub fn url(number: u8) -> String {
    format!("https://{}:6443", Lan::address(number))
}

/// Copies one of a server's token files to `token` on another host, and gives the flags that join host `number`.
pub fn joining(server: &dyn Machine, number: u8, token_file: &str, newcomer: &dyn Machine) -> String {
    newcomer.command("cat >token").input(&server.run(&format!("cat {SERVER_DIR}/{token_file}"))).run();
    format!("--server {} --token-file token", url(number))
}

/// A pod on this node that answers with its name, and with 100 kB of zeros at `/large`.
pub fn web_pod(name: &str, node: &str) -> Value {
    let script = format!(
        "echo started; cd /tmp; echo {name} >index.html; head -c 100000 /dev/zero >large; exec httpd -f -p 8080"
    );
    let mut pod = pod(name, &script);
    pod["spec"]["nodeName"] = json!(node);
    pod
}

pub fn service(name: &str, port: u16) -> Value {
    let spec = json!({"selector": {"app": name}, "ports": [{"port": port}], "ipFamilyPolicy": "PreferDualStack"});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

/// Creates ConfigMaps one after another through an agent's balancer, and notes each that was acknowledged.
pub struct Writer<'m> {
    agent: &'m dyn Machine,
    service: Box<dyn Service + 'm>,
}

const WRITE: &str = r#"
for kind in certificate key; do sed -n "s/^ *client-$kind-data: //p" admin.yaml | base64 -d; done >admin.pem
sed -n 's/^ *certificate-authority-data: //p' admin.yaml | base64 -d >ca.pem
for ((n = 0; n < 100000; n++)); do
  if curl -sf -m 1 -o /dev/null --cacert ca.pem --cert admin.pem -H 'Content-Type: application/json' \
    -d "{\"metadata\":{\"name\":\"w$n\"}}" https://127.0.0.1:6444/api/v1/namespaces/default/configmaps; then
    echo "w$n $EPOCHREALTIME" >>acknowledged
  fi
  sleep 0.1
done
"#;

impl<'m> Writer<'m> {
    pub fn start(server: &dyn Machine, agent: &'m dyn Machine) -> Self {
        agent
            .command("cat >admin.yaml; touch acknowledged")
            .input(&server.run("cat /etc/coracle/kubeconfig.yaml"))
            .run();
        agent.command("cat >write.sh").input(WRITE).run();
        let writer = Self { agent, service: agent.start("writer", "bash write.sh") };
        writer.wait_for_more(5);
        writer
    }

    /// Each write's name, and when it was acknowledged, in seconds.
    pub fn acknowledged(&self) -> Vec<(String, f64)> {
        let parse =
            |line: &str| line.split_once(' ').and_then(|(name, time)| Some((name.to_owned(), time.parse().ok()?)));
        self.agent.run("cat acknowledged").lines().filter_map(parse).collect()
    }

    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let goal = self.acknowledged().len() + count;
        wait_for("writes to be acknowledged", || {
            ensure!(self.acknowledged().len() >= goal, "they have stopped");
            Ok(())
        });
    }

    /// Requires that this server has every write that has been acknowledged so far.
    #[track_caller]
    pub fn assert_all_are_on(&self, server: &dyn Machine) {
        let acknowledged = self.acknowledged();
        let listed = wait_for("a list", || server.kubectl("get configmaps -o name").attempt());
        let stored: BTreeSet<&str> = listed.lines().filter_map(|line| line.strip_prefix("configmap/")).collect();
        let lost: Vec<_> = acknowledged.iter().filter(|(name, _)| !stored.contains(&**name)).collect();
        assert!(lost.is_empty(), "these were acknowledged, and are lost: {lost:?}");
    }

    pub fn stop(&mut self) {
        self.service.stop(Signal::SIGKILL);
    }
}
