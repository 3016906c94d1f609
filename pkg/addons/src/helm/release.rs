//! Brings one release to what its HelmChart says. `status.digest` names the inputs that were last deployed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_api::{Client, Events, Key, Kind, Object, ResourceExt, Subject, status_of, text, typed};
use coracle_workflow::{Cause, Report};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tracing::{debug, info, warn};

use super::account::Account;
use super::plan::{Inputs, Job};
use super::{CHART, CONFIG, FINALIZER, Helm, followed_secrets, version};

const NAMESPACE: Kind = Kind::new("v1", "Namespace", "namespaces");
const LOAD_DEADLINE: Duration = Duration::from_secs(60);

pub struct Releaser {
    pub client: Client,
    pub events: Events,
    pub helm: Helm,
    pub server: String,
    pub turns: Semaphore,
    /// Apart from those of `kube-system`, which a tenant's endless hook must not hold up.
    pub tenants_turn: Semaphore,
}

/// A chart that needs work.
struct Work {
    chart: Object,
    inputs: Inputs,
    digest: String,
}

impl Releaser {
    /// Works after each change, and after a failure.
    pub async fn run(self: Arc<Self>, key: Key, mut changes: watch::Receiver<String>) {
        let mut pauses = crate::pauses();
        loop {
            let patience = match self.attempt(&key).await.map_err(|error| Report(&*error).to_string()) {
                Ok(()) => Duration::MAX,
                Err(error) => {
                    debug!(namespace = key.0, chart = key.1, error, "a HelmChart will be tried again");
                    pauses.next().unwrap_or_default()
                }
            };
            match timeout(patience, changes.changed()).await {
                Ok(Ok(())) => pauses = crate::pauses(),
                Ok(Err(_)) => return,
                Err(_) => {}
            }
        }
    }

    async fn load(&self, key @ (namespace, name): &Key) -> Result<Option<Work>, Cause> {
        let Some(chart) = CHART.api(&self.client, namespace).get_opt(name).await? else { return Ok(None) };
        let config = CONFIG.api(&self.client, namespace).get_opt(name).await?;
        let mut versions = Vec::from_iter([&chart].into_iter().chain(&config).map(version));
        let config = config.map(|mut config| config.data["spec"].take()).unwrap_or_default();
        let mut inputs = Inputs { key: key.clone(), spec: chart.data["spec"].clone(), config, ..Inputs::default() };
        for name in inputs.named_secrets() {
            if let Some(secret) = Kind::SECRET.api(&self.client, namespace).get_opt(&name).await? {
                let is_followed =
                    followed_secrets(&inputs.spec).chain(followed_secrets(&inputs.config)).any(|it| it == name);
                versions.extend(secret.resource_version().filter(|_| is_followed));
                inputs.secrets.insert(name, coracle_api::secret_data(&secret));
            }
        }
        if let Some(name) = inputs.spec["repoCAConfigMap"]["name"].as_str().filter(|name| super::plan::is_word(name)) {
            let map = Kind::CONFIG_MAP.api(&self.client, namespace).get_opt(name).await?;
            let certificates: BTreeMap<String, String> = map.map(|map| typed(&map.data["data"])).unwrap_or_default();
            inputs.authorities = Vec::from_iter(certificates.into_values()).join("\n");
        }
        let digest = coracle_pki::sha256_hex(versions.join(" ").as_bytes());
        let is_done = match chart.metadata.deletion_timestamp {
            Some(_) => !chart.finalizers().iter().any(|held| held == FINALIZER),
            None => chart.data["status"]["digest"] == digest,
        };
        Ok((!is_done).then_some(Work { chart, inputs, digest }))
    }

    async fn attempt(&self, key: &Key) -> Result<(), Cause> {
        if timeout(LOAD_DEADLINE, self.load(key)).await??.is_none() {
            return Ok(());
        }
        let lease = format!("coracle-helm-{:.32}", coracle_pki::sha256_hex(format!("{key:?}").as_bytes()));
        let work = async {
            let _turn = if key.0 == "kube-system" { &self.turns } else { &self.tenants_turn }.acquire().await?;
            // Another server may have done it meanwhile.
            let Some(work) = timeout(LOAD_DEADLINE, self.load(key)).await?? else { return Ok(()) };
            let outcome = if work.chart.metadata.deletion_timestamp.is_some() {
                self.remove(&work).await
            } else {
                self.upgrade(&work).await
            };
            let Err(message) = outcome.map_err(|error| Report(&*error).to_string()) else { return Ok(()) };
            self.report_failure(&work, message).await
        };
        coracle_api::exclusively(&self.client, &lease, &self.server, work).await?
    }

    async fn report_failure(&self, Work { chart, inputs, digest }: &Work, message: String) -> Result<(), Cause> {
        let policy = [&inputs.config, &inputs.spec].into_iter().find_map(|spec| spec["failurePolicy"].as_str());
        let gives_up = policy == Some("abort") && chart.metadata.deletion_timestamp.is_none();
        let mut status = crate::status(chart, Some(false), "Failed", &message);
        status["digest"] = gives_up.then_some(digest.as_str()).into();
        crate::record(&self.client, CHART, chart, status).await?;
        self.events.tell([Subject::of(chart).warning("Failed", &message)]).await;
        // Helm's message may quote a value, so it is only for those who can read the chart.
        if text(&chart.data["status"]["conditions"][0]["status"]) != "False" {
            warn!(
                namespace = inputs.key.0,
                chart = inputs.key.1,
                "a HelmChart has failed; see `kubectl describe helmchart`"
            );
        }
        if gives_up { Ok(()) } else { Err("see its status".into()) }
    }

    /// A Helm that was killed leaves a revision pending, which would block every later one.
    async fn clear_pending(&self, inputs: &Inputs, token: &str) -> Result<Access, Cause> {
        let secrets =
            Kind::SECRET.api(&coracle_api::connect_with(&self.helm.kubeconfig(token)).await?, inputs.target()?);
        let pending =
            format!("owner=helm,name={},status in (pending-install,pending-upgrade,pending-rollback)", inputs.key.1);
        match coracle_api::list_labelled(&secrets, &pending).await {
            Err(error) if status_of(&error) == Some(403) => return Ok(Access::Denied),
            listed => {
                for revision in listed? {
                    coracle_api::delete(&secrets, &revision.name_any()).await?;
                }
            }
        }
        Ok(Access::Granted)
    }

    async fn run_helm(&self, inputs: &Inputs, job: Job) -> Result<Access, Cause> {
        let prepare = async {
            let token = Account::of(&inputs.key).ensure(&self.client, 2 * job.deadline()).await?;
            // A new binding takes a moment to reach the authorizer.
            for pause in [0, 100, 400, 1500] {
                tokio::time::sleep(Duration::from_millis(pause)).await;
                if self.clear_pending(inputs, &token).await? == Access::Granted {
                    return Ok::<_, Cause>(Some(token));
                }
            }
            Ok(None)
        };
        let Some(token) = timeout(LOAD_DEADLINE, prepare).await?? else { return Ok(Access::Denied) };
        self.helm.run(&job, &token).await.map(|()| Access::Granted)
    }

    async fn upgrade(&self, Work { chart, inputs, digest }: &Work) -> Result<(), Cause> {
        let (job, (namespace, name)) = (inputs.plan_upgrade()?, &inputs.key);
        CHART.set_finalizer(&self.client, &inputs.key, FINALIZER, true).await?;
        if chart.data["status"]["conditions"][0]["status"] != "False" {
            crate::record(&self.client, CHART, chart, crate::status(chart, None, "Running", "Helm is running")).await?;
        }
        if self.run_helm(inputs, job).await? == Access::Denied {
            let (target, remedy) =
                (inputs.target()?, "put the HelmChart there or in kube-system, or bind that account to a role there");
            return Err(
                format!("the ServiceAccount {namespace}/helm-{name} has no rights in {target}; {remedy}").into()
            );
        }
        let message = format!("deployed generation {}", chart.metadata.generation.unwrap_or_default());
        let mut status = crate::status(chart, Some(true), "Deployed", &message);
        status["digest"] = digest.as_str().into();
        crate::record(&self.client, CHART, chart, status).await?;
        self.events.tell([Subject::of(chart).news("Deployed", message)]).await;
        info!(namespace, chart = name, "deployed a HelmChart");
        Ok(())
    }

    async fn remove(&self, Work { chart, inputs, .. }: &Work) -> Result<(), Cause> {
        // A namespace that is being deleted admits no account, and takes along all that one could have made in it.
        let is_going = NAMESPACE.api(&self.client, "").get(&inputs.key.0).await?.metadata.deletion_timestamp.is_some();
        if !is_going && self.run_helm(inputs, inputs.plan_removal()?).await? == Access::Denied {
            let message = "its account has no rights in the target namespace; if there is a release, uninstall it with `coracle helm`";
            self.events.tell([Subject::of(chart).warning("NotUninstalled", message)]).await;
        }
        Account::of(&inputs.key).remove(&self.client).await?;
        Ok(CHART.set_finalizer(&self.client, &inputs.key, FINALIZER, false).await?)
    }
}

#[derive(PartialEq)]
enum Access {
    Granted,
    Denied,
}
