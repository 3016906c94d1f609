use k8s_openapi::api::core::v1::Service;
use serde_json::json;
use tokio::{sync::mpsc::UnboundedReceiver, task::JoinSet};

use super::*;
use crate::testing::{Log, api, sample};

struct Fixture {
    calls: UnboundedReceiver<api::Call>,
    cluster: Arc<Mutex<Cluster>>,
    _task: JoinSet<Infallible>,
}

impl Fixture {
    fn start() -> Self {
        let (client, calls) = api::start();
        let cluster = Arc::new(Mutex::new(Cluster::default()));
        let mut task = JoinSet::new();
        task.spawn(follow(client, cluster.clone(), |cluster| &mut cluster.services));
        Self { calls, cluster, _task: task }
    }

    async fn call(&mut self) -> api::Call {
        timeout(Duration::from_secs(3600), self.calls.recv()).await.unwrap().unwrap()
    }

    fn known(&self) -> Option<String> {
        let cluster = lock(&self.cluster);
        let table = cluster.services.as_ref()?;
        Some(["a", "b", "c"].into_iter().filter(|name| table.of_service("shop", name).count() == 1).collect())
    }
}

fn service(name: &str) -> Service {
    sample::service(name, json!({"clusterIP": "None"}))
}

#[tokio::test(start_paused = true)]
async fn the_table_follows_events_and_takes_a_new_list_only_whole() {
    let mut log = Log::capture();
    let mut api = Fixture::start();
    api.call().await.list(&[service("a")], "more");
    let last_page = api.call().await;
    assert_eq!(api.known(), None);
    last_page.list(&[service("b")], "");
    let watch = api.call().await.watch();
    assert_eq!(api.known().unwrap(), "ab");

    watch.event("ADDED", &service("c"));
    watch.event("DELETED", &service("a"));
    watch.event("ERROR", &json!({"status": "Failure", "reason": "Expired", "code": 410}));
    api.call().await.list(&[service("a")], "more");
    let last_page = api.call().await;
    assert_eq!(api.known().unwrap(), "bc");
    assert_eq!(log.count("WARN"), 0);

    drop(last_page);
    api.call().await.list(&[service("b")], "");
    let _watch = api.call().await.watch();
    assert_eq!(api.known().unwrap(), "b");
}

#[tokio::test(start_paused = true)]
async fn an_outage_keeps_the_state_and_costs_two_log_lines() {
    let mut log = Log::capture();
    let mut api = Fixture::start();
    api.call().await.list(&[service("a")], "");
    drop(api.call().await);
    for attempt in 0..40 {
        let before = Instant::now();
        let call = api.call().await;
        let waited = before.elapsed();
        assert!(waited <= LAST_RETRY && (attempt < 5 || waited >= LAST_RETRY / 2), "{attempt}: {waited:?}");
        if attempt % 2 == 0 {
            call.respond(403).send(&json!({"status": "Failure", "reason": "Forbidden", "code": 403}));
        }
    }
    let _never_answered = api.call().await;
    let retry = api.call().await;
    assert_eq!(api.known().unwrap(), "a");

    retry.list(&[service("b")], "");
    let _watch = api.call().await.watch();
    assert_eq!(api.known().unwrap(), "b");
    assert_eq!([log.count("cannot follow"), log.count("up to date"), log.count("\n")], [1, 1, 2]);
}
