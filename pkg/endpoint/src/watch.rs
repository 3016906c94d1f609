//! The Watch service.

use std::collections::VecDeque;
use std::mem;

use coracle_store::{Notice, Refusal, WatchId, WatchResponse, WatchStream};
use futures::stream;
use prost::Message;
use tonic::{Request, Status, Streaming};

use crate::generated::etcdserverpb as pb;
use crate::generated::etcdserverpb::watch_request::RequestUnion;
use crate::limits::MAX_MESSAGE_BYTES;
use crate::service::{Replies, Reply, Service};
use crate::{decode, encode, status};

/// Marks a response that is for no watch, or for all of them.
const NO_WATCH: WatchId = -1;

#[tonic::async_trait]
impl pb::watch_server::Watch for Service {
    type WatchStream = Replies<pb::WatchResponse>;

    async fn watch(&self, request: Request<Streaming<pb::WatchRequest>>) -> Reply<Self::WatchStream> {
        // With this, a client asks to be sent elsewhere when this server can no longer hear of changes.
        let needs_leader = request.metadata().get("hasleader").is_some_and(|value| value == "true");
        let conversation = Conversation {
            service: self.clone(),
            requests: Some(request.into_inner()),
            watches: self.store.watch_stream(),
            unsent: VecDeque::new(),
        };
        self.stream(stream::try_unfold(conversation, move |mut this| async move {
            let store = this.service.store.clone();
            tokio::select! {
                biased;
                () = store.cut_off(), if needs_leader => Err(Status::unavailable("etcdserver: no leader")),
                response = this.next() => Ok(Some((response?, this))),
            }
        }))
    }
}

struct Conversation {
    service: Service,
    /// `None` once the client has finished sending. Its watches go on.
    requests: Option<Streaming<pb::WatchRequest>>,
    watches: WatchStream,
    /// The remaining fragments of one response.
    unsent: VecDeque<pb::WatchResponse>,
}

impl Conversation {
    async fn next(&mut self) -> Result<pb::WatchResponse, Status> {
        loop {
            if let Some(response) = self.unsent.pop_front() {
                return Ok(response);
            }
            match (self.watches.poll().await.map_err(status::from_store)?, &mut self.requests) {
                (Some(response), _) => self.queue(response),
                (None, None) => self.watches.ready().await,
                (None, Some(requests)) => tokio::select! {
                    () = self.watches.ready() => {}
                    request = requests.message() => self.handle(request?).await?,
                },
            }
        }
    }

    async fn handle(&mut self, request: Option<pb::WatchRequest>) -> Result<(), Status> {
        let request = request.map(|request| request.request_union);
        // Both speak of "now", which must include what other servers have acknowledged.
        if matches!(request, Some(Some(RequestUnion::CreateRequest(_) | RequestUnion::ProgressRequest(_)))) {
            self.service.store.catch_up().await.map_err(status::from_store)?;
        }
        match request {
            Some(Some(RequestUnion::CreateRequest(create))) => self.watches.create(decode::watch(create)),
            Some(Some(RequestUnion::CancelRequest(cancel))) => self.watches.cancel(cancel.watch_id),
            Some(Some(RequestUnion::ProgressRequest(_))) => self.watches.request_progress(),
            // As in etcd, a request of an unknown kind does not end the other watches.
            Some(None) => {}
            None => self.requests = None,
        }
        Ok(())
    }

    fn queue(&mut self, response: WatchResponse) {
        let base = pb::WatchResponse { header: self.service.header(response.revision), ..Default::default() };
        let message = match response.notice {
            Notice::Created(watch_id) => pb::WatchResponse { watch_id, created: true, ..base },
            Notice::Refused(refusal) => {
                let cancel_reason = reason(refusal).to_owned();
                pb::WatchResponse { watch_id: NO_WATCH, created: true, canceled: true, cancel_reason, ..base }
            }
            Notice::Canceled(watch_id) => pb::WatchResponse { watch_id, canceled: true, ..base },
            // etcd gives no revision here, so that no client takes this for progress.
            Notice::Compacted { id: watch_id, compact_revision } => {
                pb::WatchResponse { header: self.service.header(0), watch_id, canceled: true, compact_revision, ..base }
            }
            Notice::Progress(watch_id) => pb::WatchResponse { watch_id, ..base },
            Notice::StreamProgress => pb::WatchResponse { watch_id: NO_WATCH, ..base },
            Notice::Events { id: watch_id, events, fragment } => {
                let events = events.into_iter().map(encode::event).collect();
                let message = pb::WatchResponse { watch_id, events, ..base };
                if fragment {
                    return self.unsent.extend(fragments(message));
                }
                message
            }
        };
        self.unsent.push_back(message);
    }
}

/// Splits a response into messages of at most [`MAX_MESSAGE_BYTES`], or of one event.
fn fragments(mut last: pb::WatchResponse) -> Vec<pb::WatchResponse> {
    /// The most that a field's tag and length take.
    const FRAMING: usize = 6;
    let events = mem::take(&mut last.events);
    let capacity = MAX_MESSAGE_BYTES - last.encoded_len() - FRAMING;
    let (mut messages, mut size) = (Vec::new(), 0);
    for event in events {
        let event_size = event.encoded_len() + FRAMING;
        if size > 0 && size + event_size > capacity {
            let events = mem::take(&mut last.events);
            messages.push(pb::WatchResponse { events, fragment: true, ..last.clone() });
            size = 0;
        }
        size += event_size;
        last.events.push(event);
    }
    messages.push(last);
    messages
}

fn reason(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::NegativeStart => status::COMPACTED,
        Refusal::EmptyRange => "mvcc: watcher range is empty",
        Refusal::DuplicateId => "mvcc: duplicate watch ID provided on the WatchStream",
        Refusal::TooManyWatches => "this stream has too many watches; open another",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generated::mvccpb::{Event, KeyValue};

    #[test]
    fn every_fragment_but_the_last_says_that_more_follow() {
        let event = |size| Event {
            kv: Some(KeyValue { value: vec![0; size].into(), ..Default::default() }),
            ..Default::default()
        };
        let events = [3 << 20, 900_000, 900_000, 900_000].map(event).into();
        let parts = fragments(pb::WatchResponse { watch_id: 7, events, ..Default::default() });
        let parts: Vec<_> = parts.iter().map(|part| (part.watch_id, part.events.len(), part.fragment)).collect();
        assert_eq!(parts, [(7, 1, true), (7, 2, true), (7, 1, false)]);
    }
}
