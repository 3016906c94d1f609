//! An API server whose every reply the test gives by hand.

use std::{convert::Infallible, io};

use futures::stream::poll_fn;
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use serde::Serialize;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

pub struct Call {
    /// Such as `GET /api/v1/services?&limit=50`.
    pub line: String,
    reply: oneshot::Sender<(u16, mpsc::UnboundedReceiver<String>)>,
}

/// A response body. Dropping it ends the response.
pub struct Body(mpsc::UnboundedSender<String>);

/// Dropping a call fails it as a refused connection would.
pub fn start() -> (kube::Client, mpsc::UnboundedReceiver<Call>) {
    let (calls, received) = mpsc::unbounded_channel();
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        let (reply, replied) = oneshot::channel();
        drop(calls.send(Call { line: format!("{} {}", request.method(), request.uri()), reply }));
        async move {
            let (status, mut lines) = replied.await.map_err(|_| io::Error::from(io::ErrorKind::ConnectionRefused))?;
            let frame = |line| Ok::<_, Infallible>(Frame::data(Bytes::from(line)));
            let body = StreamBody::new(poll_fn(move |context| lines.poll_recv(context).map(|line| line.map(frame))));
            Response::builder().status(status).body(body).map_err(io::Error::other)
        }
    });
    (kube::Client::new(service, "default"), received)
}

impl Call {
    pub fn respond(self, status: u16) -> Body {
        let (body, lines) = mpsc::unbounded_channel();
        self.reply.send((status, lines)).unwrap();
        Body(body)
    }

    /// `more` is the token of the next page, or empty.
    pub fn list(self, items: &[impl Serialize], more: &str) {
        assert!(!self.line.contains("watch=true"), "expected a list, got {}", self.line);
        self.respond(200).send(&json!({"metadata": {"resourceVersion": "1", "continue": more}, "items": items}));
    }

    pub fn watch(self) -> Body {
        assert!(self.line.contains("watch=true"), "expected a watch, got {}", self.line);
        self.respond(200)
    }
}

impl Body {
    pub fn send(&self, value: &impl Serialize) {
        self.0.send(serde_json::to_string(value).unwrap() + "\n").unwrap();
    }

    pub fn event(&self, kind: &str, object: &impl Serialize) {
        self.send(&json!({"type": kind, "object": object}));
    }
}
