//! How this machine's server or agent is. Each part is asked by itself, so one that is down hides no other.

use std::time::Duration;

use coracle_api::Probe;
use coracle_backup::Shelves;
use coracle_config::{Layout, SnapshotSettings};
use coracle_etcd::{Home, Usage};
use coracle_pki::Kubeconfig;
use coracle_service::Instance;
use coracle_supervisor::Component;
use coracle_workflow::{Cause, Report};
use serde::Serialize;

use crate::certificates::{self, Certificate};
use crate::{Error, commands};

const DEADLINE: Duration = Duration::from_secs(4);

#[derive(Serialize)]
pub struct Status {
    pub role: &'static str,
    /// `stopped`, `starting` or `ready`.
    pub state: &'static str,
    pub release: Option<String>,
    pub components: Vec<Component>,
    pub api_is_ready: bool,
    pub datastore: Option<DatastoreStatus>,
    pub members: Vec<MemberStatus>,
    pub certificates: Vec<Certificate>,
    pub last_snapshot: Option<LastSnapshot>,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct DatastoreStatus {
    pub is_healthy: bool,
    #[serde(flatten)]
    pub usage: Option<Usage>,
}

#[derive(Serialize)]
pub struct MemberStatus {
    pub node: String,
    pub address: String,
    pub is_learner: bool,
    pub is_well: bool,
}

#[derive(Serialize)]
pub struct LastSnapshot {
    pub name: String,
    /// In Unix seconds.
    pub created: i64,
}

async fn bounded<T>(work: impl Future<Output = Result<T, Cause>>) -> Result<T, String> {
    let outcome = tokio::time::timeout(DEADLINE, work).await.map_err(|_| "there is no answer".to_owned())?;
    outcome.map_err(|error| Report(&*error).to_string())
}

async fn check_api(layout: &Layout) -> Result<(), Cause> {
    let login =
        Kubeconfig::load(&layout.credentials(), "coracle").or_else(|| Kubeconfig::load(&layout.agent(), "kubelet"));
    let login = login.ok_or("this machine has no credentials yet")?;
    Ok(Probe::new(&login, Some(format!("https://{}/readyz", login.server))).await?.check().await?)
}

async fn load_usage(layout: &Layout) -> Result<Usage, Cause> {
    let target = &commands::load_source(layout)?.target;
    let ask = |endpoint| Box::pin(async move { target.reach(endpoint).await?.usage().await });
    Ok(futures::future::select_ok(target.endpoints.iter().map(String::as_str).map(ask)).await?.0)
}

async fn check_datastore(layout: &Layout) -> Result<(), Cause> {
    let alarms = commands::load_source(layout)?.target.connect(Duration::ZERO).await?.alarms().await?;
    if alarms.is_empty() { Ok(()) } else { Err(format!("it has the alarm {}", alarms.join(", ")).into()) }
}

pub async fn load(layout: &Layout, snapshots: &SnapshotSettings) -> Result<Status, Cause> {
    let (instance, is_server) = (Instance::find(layout).await, layout.server().exists());
    if instance.is_none() && std::fs::read_dir(if is_server { layout.server() } else { layout.agent() }).is_err() {
        return Err(Error::NothingHere(layout.root().to_owned()).into());
    }
    let members =
        async { if Home(layout.etcd()).is_in_use() { commands::members(layout).await } else { Ok(Vec::new()) } };
    let (api, usage, health, members) = tokio::join!(
        bounded(check_api(layout)),
        bounded(load_usage(layout)),
        bounded(check_datastore(layout)),
        bounded(members)
    );
    let describe = |(seat, is_well): (coracle_etcd::Seat, bool)| MemberStatus {
        node: seat.node().to_owned(),
        address: seat.peer_url,
        is_learner: seat.is_learner,
        is_well,
    };
    let newest = Shelves::new(snapshots).list_on_disk()?.into_iter().max_by_key(|listed| listed.created);
    let mut status = Status {
        role: if is_server { "server" } else { "agent" },
        state: instance.as_ref().map_or("stopped", |found| if found.is_ready { "ready" } else { "starting" }),
        release: instance.as_ref().map(|found| found.release.to_string()),
        components: instance.map(|found| found.components).unwrap_or_default(),
        api_is_ready: api.is_ok(),
        datastore: is_server.then(|| DatastoreStatus { is_healthy: health.is_ok(), usage: usage.ok() }),
        members: members.unwrap_or_default().into_iter().map(describe).collect(),
        certificates: certificates::list(layout).unwrap_or_default(),
        last_snapshot: newest.map(|listed| LastSnapshot { name: listed.name, created: listed.created.as_second() }),
        problems: Vec::new(),
    };
    status.problems = status.plan_problems(api.err(), health.err().filter(|_| is_server));
    Ok(status)
}

impl Status {
    fn plan_problems(&self, api: Option<String>, datastore: Option<String>) -> Vec<String> {
        if self.state == "stopped" {
            return vec![format!("the {} is not running; start it, and see `coracle history` if it fails", self.role)];
        }
        let down = self.components.iter().filter(|component| component.pid.is_none());
        let mut all = Vec::from_iter(
            down.map(|Component { name, .. }| format!("{name} is down; see logs/{name}.log in the data dir")),
        );
        all.extend(
            (self.state == "starting").then(|| "it is still starting; `coracle history` shows the step".to_owned()),
        );
        all.extend(api.map(|reason| format!("the API is not ready: {reason}")));
        all.extend(datastore.map(|reason| format!("the datastore is not healthy: {reason}")));
        let unwell = self.members.iter().filter(|member| !member.is_well);
        all.extend(unwell.map(|member| format!("the etcd member on {} is down, or has no leader", member.node)));
        all
    }
}
