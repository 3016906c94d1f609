//! Runs a connection's calls inside the connection's own task.
//!
//! With a task for each call, the connection would wake after each answer and send it alone. Here all the answers of
//! one commit leave in one write, and no two threads contend for the connection's state.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;

/// HTTP/2's limit on streams bounds the queue.
#[derive(Clone)]
pub(crate) struct Executor(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, call: F) {
        // Only the connection starts calls, and it ends before the receiver does.
        let _ = self.0.send(call.boxed());
    }
}

pub(crate) struct Calls(mpsc::UnboundedReceiver<BoxFuture<'static, ()>>);

impl Calls {
    pub fn new() -> (Self, Executor) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(receiver), Executor(sender))
    }

    /// Drives `connection` and the calls that it starts. Those still running when it ends are dropped.
    pub async fn beside<T>(mut self, connection: impl Future<Output = T>) -> T {
        let (mut connection, mut running) = (pin!(connection), FuturesUnordered::new());
        poll_fn(|context| {
            loop {
                while let Poll::Ready(Some(())) = running.poll_next_unpin(context) {}
                let outcome = connection.as_mut().poll(context);
                if outcome.is_ready() || self.0.is_empty() {
                    return outcome;
                }
                running.extend(std::iter::from_fn(|| self.0.try_recv().ok()));
            }
        })
        .await
    }
}
