//! A copy in memory of what matters about the objects of one kind.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::{PartialObjectMeta, TypeMeta};
use kube::runtime::watcher::{Config, Event};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use crate::{Key, Kind, Object, Pauses, key};

/// Whole objects are in memory only one page at a time.
const PAGE_SIZE: u32 = 100;

pub type Table<V> = BTreeMap<Key, V>;
type Events = BoxStream<'static, watcher::Result<Event<Object>>>;

/// Which objects to follow.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    /// A field selector.
    Fields(&'static str),
    /// All, but no more than their metadata is ever sent.
    Metadata,
}

/// It watches from its first [`read`](Self::read) until it is dropped or [`rest`](Self::rest)s.
pub struct Mirror<V> {
    pub(crate) client: Client,
    pub(crate) kind: Kind,
    pub(crate) scope: Scope,
    /// `None` leaves an object out. Only a change in the view counts as a change.
    pub(crate) view: fn(&Object) -> Option<V>,
    pub(crate) changed: Arc<Notify>,
    pub(crate) interest: watch::Sender<Interest<V>>,
    pub(crate) running: Option<Running<V>>,
}

/// `None` is every object.
pub(crate) type Interest<V> = Option<Box<dyn Fn(&Key, &V) -> bool + Send + Sync>>;

pub(crate) struct Running<V> {
    table: watch::Receiver<Option<Arc<Table<V>>>>,
    _task: AbortOnDropHandle<()>,
}

fn events(client: Client, kind: Kind, scope: Scope) -> Events {
    let (config, pauses) = (Config::default().page_size(PAGE_SIZE), Pauses(Duration::ZERO));
    let whole =
        |partial: PartialObjectMeta<Object>| Object { types: None, metadata: partial.metadata, data: ().into() };
    let events = match scope {
        Scope::All => watcher(kind.api(&client, ""), config).boxed(),
        Scope::Fields(fields) => watcher(kind.api(&client, ""), config.fields(fields)).boxed(),
        Scope::Metadata => watcher(Api::all_with(client, &kind.resource()), config)
            .map_ok(move |event| match event {
                Event::Init => Event::Init,
                Event::InitApply(partial) => Event::InitApply(whole(partial)),
                Event::InitDone => Event::InitDone,
                Event::Apply(partial) => Event::Apply(whole(partial)),
                Event::Delete(partial) => Event::Delete(whole(partial)),
            })
            .boxed(),
    };
    // The items of a list do not say what they are.
    let types = TypeMeta { api_version: kind.api_version.to_owned(), kind: kind.name.to_owned() };
    events.modify(move |object| object.types = Some(types.clone())).backoff(pauses).boxed()
}

/// Whether that made a change of interest.
fn put<V: Clone + PartialEq>(
    table: &mut Option<Arc<Table<V>>>,
    key: Key,
    view: Option<V>,
    interest: &Interest<V>,
) -> bool {
    let Some(table) = table.as_mut().filter(|table| table.get(&key) != view.as_ref()) else { return false };
    let is_news =
        interest.as_ref().is_none_or(|heeds| table.get(&key).into_iter().chain(&view).any(|it| heeds(&key, it)));
    match view {
        Some(view) => Arc::make_mut(table).insert(key, view),
        None => Arc::make_mut(table).remove(&key),
    };
    is_news
}

impl<V: Clone + PartialEq + Send + Sync + 'static> Mirror<V> {
    /// Waits for the first whole list. After that it gives the last known state, also while the API is away.
    pub async fn read(&mut self) -> Arc<Table<V>> {
        let running = self.running.take().unwrap_or_else(|| self.start());
        let listed = self.running.insert(running).table.wait_for(Option::is_some).await;
        listed.ok().and_then(|table| table.clone()).expect("the task lives as long as its handle")
    }

    /// Like [`Self::read`] if it `is_needed`. Otherwise it rests, and gives an empty table.
    pub async fn read_if(&mut self, is_needed: bool) -> Arc<Table<V>> {
        if is_needed {
            return self.read().await;
        }
        self.running = None;
        Arc::default()
    }

    /// From now on, only changes of these objects lead to a pass, though all are kept. Call it before the read.
    pub fn heed_only(&self, test: impl Fn(&Key, &V) -> bool + Send + Sync + 'static) {
        self.interest.send_replace(Some(Box::new(test)));
    }

    fn start(&self) -> Running<V> {
        let interest = self.interest.subscribe();
        let (mut events, kind) = (events(self.client.clone(), self.kind, self.scope), self.kind.name);
        let ((publish, table), view, changed) = (watch::channel(None), self.view, self.changed.clone());
        let task = tokio::spawn(async move {
            let mut listed = Table::new();
            while let Some(event) = events.next().await {
                let is_news = publish.send_if_modified(|table| {
                    match event {
                        Ok(Event::Apply(object)) => return put(table, key(&object), view(&object), &interest.borrow()),
                        Ok(Event::Delete(object)) => return put(table, key(&object), None, &interest.borrow()),
                        Ok(Event::InitDone) => return table.replace(std::mem::take(&mut listed).into()) != *table,
                        Ok(Event::Init) => listed.clear(),
                        Ok(Event::InitApply(object)) => listed.extend(view(&object).map(|view| (key(&object), view))),
                        Err(error) => debug!(kind, %error, "watch failed"),
                    }
                    false
                });
                if is_news {
                    changed.notify_one();
                }
            }
        });
        Running { table, _task: AbortOnDropHandle::new(task) }
    }
}
