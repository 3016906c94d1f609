//! Ends connections on which the client has stopped. One that waits for its backend, as a long poll does, is not stalled.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, sleep};

use super::pool::Lease;

/// The time for the handshake and the first request's head. The other limits are checked at this interval.
const FIRST_REQUEST: Duration = Duration::from_secs(10);
/// Longer than the minute for which load balancers reuse an idle connection.
const CLIENT_SILENCE: Duration = Duration::from_secs(70);
const BACKEND_SILENCE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Activity {
    /// Counts the heads and frames that have passed.
    moves: AtomicUsize,
    /// The requests that wait for their backend, less those whose body the backend is waiting for.
    excuses: AtomicIsize,
}

/// Counts towards [`Activity::excuses`] until it is dropped, which is a move.
pub struct Wait(Arc<Activity>, isize);

impl Drop for Wait {
    fn drop(&mut self) {
        self.0.excuses.fetch_sub(self.1, Relaxed);
        self.0.moved();
    }
}

#[derive(Clone, Copy)]
pub enum Awaited {
    Backend = 1,
    /// A stream that may rest.
    Nobody = 0,
    Client = -1,
}

impl Activity {
    fn moved(&self) {
        self.moves.fetch_add(1, Relaxed);
    }

    pub fn wait_for(self: &Arc<Self>, awaited: Awaited) -> Wait {
        self.moved();
        self.excuses.fetch_add(awaited as isize, Relaxed);
        Wait(self.clone(), awaited as isize)
    }

    pub async fn stalled(&self) {
        let mut last = (0, Instant::now());
        loop {
            sleep(FIRST_REQUEST).await;
            let limit = if self.excuses.load(Relaxed) > 0 { BACKEND_SILENCE } else { CLIENT_SILENCE };
            match self.moves.load(Relaxed) {
                0 => return,
                moves if moves != last.0 => last = (moves, Instant::now()),
                _ if last.1.elapsed() >= limit => return,
                _ => {}
            }
        }
    }
}

/// A body on its way through, which tells its connection's [`Activity`] how it fares.
pub struct Relayed {
    /// `None` is an empty one.
    body: Option<Incoming>,
    source: (Arc<Activity>, Awaited),
    wait: Option<Wait>,
    /// The backend's connection, which can serve again once this has been read to its end.
    pub lease: Option<Lease>,
}

impl Relayed {
    pub fn new(body: Option<Incoming>, activity: &Arc<Activity>, source: Awaited) -> Self {
        Self { body, source: (activity.clone(), source), wait: None, lease: None }
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, source: (activity, source), wait, .. } = &mut *self;
        let frame = body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context));
        match &frame {
            Poll::Pending => _ = wait.get_or_insert_with(|| activity.wait_for(*source)),
            Poll::Ready(frame) => {
                activity.moved();
                *wait = None;
                body.take_if(|_| frame.is_none());
            }
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take().filter(|_| self.is_end_stream()) {
            lease.give_back();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn lifetime(waits: &[Awaited]) -> u64 {
        let (activity, started) = (Arc::<Activity>::default(), Instant::now());
        let _waits = Vec::from_iter(waits.iter().map(|awaited| activity.wait_for(*awaited)));
        activity.stalled().await;
        started.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_wait_for_the_backend_excuses_silence() {
        assert_eq!(lifetime(&[]).await, 10);
        assert_eq!(lifetime(&[Awaited::Nobody]).await, 80);
        assert_eq!(lifetime(&[Awaited::Backend, Awaited::Client]).await, 80);
        assert_eq!(lifetime(&[Awaited::Backend]).await, 3610);
    }
}
