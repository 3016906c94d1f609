//! Answers HTTP's CONNECT.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::UnixListener;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{Dial, splice};

/// The pause after a failed accept, which usually means that descriptors ran out.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn answer(
    request: Request<Incoming>,
    dial: Dial,
    closing: CancellationToken,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let target = request.uri().host().zip(request.uri().port_u16()).filter(|_| request.method() == Method::CONNECT);
    let dialled = match target {
        Some((host, port)) => dial(host.trim_matches(['[', ']']).to_owned(), port).await,
        None => Err("only CONNECT HOST:PORT is served".to_owned()),
    };
    Ok(match dialled {
        Ok(stream) => {
            tokio::spawn(closing.run_until_cancelled_owned(async move {
                if let Ok(caller) = hyper::upgrade::on(request).await {
                    splice(TokioIo::new(caller), stream).await;
                }
            }));
            Response::default()
        }
        Err(reason) => {
            let mut response = Response::new(reason.clone().into());
            *response.status_mut() = StatusCode::BAD_GATEWAY;
            // Go's clients show the status line alone.
            ReasonPhrase::try_from(reason).into_iter().for_each(|phrase| _ = response.extensions_mut().insert(phrase));
            response
        }
    })
}

/// Serves whoever can open the socket, until it is dropped, which ends every stream.
pub async fn serve_proxy(listener: UnixListener, dial: Dial) -> Infallible {
    let closing = CancellationToken::new();
    let _close_all = closing.drop_guard_ref();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (dial, token) = (dial.clone(), closing.clone());
        let service = service_fn(move |request| answer(request, dial.clone(), token.clone()));
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(closing.clone().run_until_cancelled_owned(connection.with_upgrades()));
    }
}
