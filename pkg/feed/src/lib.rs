//! Carries what the servers have planned for a node to that node, and the node's reports back.
//!
//! A node cannot be let read every Secret or pod, and should not have to watch them. So each server works out one page
//! for each topic and node, and the node asks for the pages that differ from those it has.
//!
//! Invariant: a page is the whole truth about its topic, so a node may miss any, and may change servers at any time. A
//! node keeps its last page for as long as no server has another.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use coracle_api::{Client, Kind, NodeView};
use coracle_workflow::{Cause, Report};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

/// How long a server holds a request for which it has no news.
pub const WAIT: Duration = Duration::from_secs(60);
const ANSWER_DEADLINE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

/// Nodes of different releases read `T`, so fields are only added to it.
pub struct Topic<T>(&'static str, PhantomData<fn() -> T>);

impl<T> Topic<T> {
    pub const fn new(name: &'static str) -> Self {
        Self(name, PhantomData)
    }
}

/// It may hold secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Page {
    digest: String,
    json: String,
}

impl Page {
    fn of(value: &impl Serialize) -> Arc<Self> {
        let json = serde_json::to_string(value).expect("a page is valid JSON");
        Arc::new(Self { digest: coracle_pki::sha256_hex(json.as_bytes()), json })
    }
}

/// These two are by topic.
pub type Pages = BTreeMap<String, Page>;
pub type Digests = BTreeMap<String, String>;

struct Edition {
    common: Arc<Page>,
    by_node: BTreeMap<String, Arc<Page>>,
}

/// A server's pages. Clones share them.
#[derive(Clone, Default)]
pub struct Feed(watch::Sender<BTreeMap<&'static str, Edition>>);

impl Feed {
    /// A node that has no page of its own gets `common`.
    pub fn publish<T: Serialize>(&self, topic: &Topic<T>, common: &T, by_node: &BTreeMap<String, T>) {
        let by_node = by_node.iter().map(|(node, value)| (node.clone(), Page::of(value))).collect();
        let edition = Edition { common: Page::of(common), by_node };
        self.0.send_modify(|editions| _ = editions.insert(topic.0, edition));
    }

    /// The node's pages that differ from those that it `knows`. It is empty if there are none within [`WAIT`].
    pub async fn news(&self, node: &str, knows: &Digests) -> Pages {
        let (mut editions, mut news) = (self.0.subscribe(), Pages::new());
        let has_news = editions.wait_for(|editions| {
            for (topic, edition) in editions {
                let page = edition.by_node.get(node).unwrap_or(&edition.common);
                if knows.get(*topic) != Some(&page.digest) {
                    news.insert((*topic).to_owned(), Page::clone(page));
                }
            }
            !news.is_empty()
        });
        drop(timeout(WAIT, has_news).await);
        news
    }
}

/// A node's pages. Clones share them.
#[derive(Clone, Default)]
pub struct Inbox(watch::Sender<Pages>);

impl Inbox {
    /// Keeps asking for [`Feed::news`]. Runs until it is dropped.
    pub async fn fill<F: Future<Output = Result<Pages, Cause>>>(self, ask: impl Fn(Digests) -> F) -> Infallible {
        loop {
            let knows = self.0.borrow().iter().map(|(topic, page)| (topic.clone(), page.digest.clone())).collect();
            let answer = timeout(WAIT + ANSWER_DEADLINE, ask(knows)).await.map_err(Cause::from).flatten();
            match answer.map_err(|error| Report(&*error).to_string()) {
                Ok(news) if news.is_empty() => {}
                Ok(news) => self.0.send_modify(|pages| pages.extend(news)),
                // The links to the servers report one that is away.
                Err(error) => {
                    debug!(error, "cannot read the feed");
                    sleep(RETRY).await;
                }
            }
        }
    }

    pub fn subscribe<T>(&self, topic: &Topic<T>) -> Subscription<T> {
        Subscription { topic: Topic::new(topic.0), pages: self.0.subscribe(), seen: String::new() }
    }
}

pub struct Subscription<T> {
    topic: Topic<T>,
    pages: watch::Receiver<Pages>,
    seen: String,
}

impl<T: DeserializeOwned> Subscription<T> {
    /// Waits for a page that differs from the last that this gave. Cancelling loses nothing.
    pub async fn next(&mut self) -> T {
        let topic = self.topic.0;
        loop {
            if let Some(page) = self.pages.borrow_and_update().get(topic).filter(|page| page.digest != self.seen) {
                self.seen.clone_from(&page.digest);
                match serde_json::from_str(&page.json) {
                    Ok(value) => return value,
                    Err(_) => warn!(topic, "cannot read what the server sends; upgrade this node"),
                }
            }
            if self.pages.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Replaces `page` with the next one if that comes within `patience`.
    pub async fn update_within(&mut self, patience: Duration, page: &mut T) {
        if let Ok(next) = timeout(patience, self.next()).await {
            *page = next;
        }
    }
}

/// What a node says about a topic, as JSON in an annotation of its Node. Only that node and administrators can write it.
pub struct Slot<R>(&'static str, PhantomData<fn() -> R>);

impl<R: Serialize + DeserializeOwned> Slot<R> {
    /// `annotation` is under `coracle.io/`.
    pub const fn new(annotation: &'static str) -> Self {
        Self(annotation, PhantomData)
    }

    pub fn read(&self, node: &NodeView) -> Option<R> {
        serde_json::from_str(node.annotations.get(self.0)?).ok()
    }
}

/// Writes a node's slots.
#[derive(Clone)]
pub struct Reporter {
    client: Client,
    node: String,
    written: BTreeMap<&'static str, Option<String>>,
}

impl Reporter {
    /// `client` is the kubelet's.
    pub fn new(client: Client, node: String) -> Self {
        Self { client, node, written: BTreeMap::new() }
    }

    /// `None` clears the slot. It keeps trying until the API server has taken it.
    pub async fn report<R: Serialize>(&mut self, slot: &Slot<R>, report: Option<R>) {
        let text = report.map(|report| json!(report).to_string());
        let (nodes, patch) =
            (Kind::NODE.api(&self.client, ""), json!({ "metadata": { "annotations": { slot.0: text } } }));
        while self.written.get(slot.0) != Some(&text) {
            self.written.remove(slot.0);
            match timeout(ANSWER_DEADLINE, coracle_api::merge(&nodes, &self.node, &patch)).await {
                Ok(Ok(Some(_))) => _ = self.written.insert(slot.0, text.clone()),
                _ => sleep(RETRY).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORD: Topic<String> = Topic::new("word");

    #[tokio::test(start_paused = true)]
    async fn a_node_hears_of_its_own_page_and_of_nothing_else() {
        let (feed, inbox) = (Feed::default(), Inbox::default());
        let (server, mut words) = (feed.clone(), inbox.subscribe(&WORD));
        tokio::spawn(inbox.fill(move |knows| {
            let server = server.clone();
            async move { Ok(server.news("a", &knows).await) }
        }));
        assert!(timeout(3 * WAIT, words.next()).await.is_err());
        feed.publish(&WORD, &"all".to_owned(), &BTreeMap::new());
        assert_eq!(words.next().await, "all");
        feed.publish(&WORD, &"all".to_owned(), &[("b".to_owned(), "theirs".to_owned())].into());
        assert!(timeout(3 * WAIT, words.next()).await.is_err());
        feed.publish(&WORD, &"all".to_owned(), &[("a".to_owned(), "ours".to_owned())].into());
        assert_eq!(words.next().await, "ours");
    }
}
