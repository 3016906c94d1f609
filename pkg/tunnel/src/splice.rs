//! Joins two streams.

use std::time::Duration;

use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

/// How long one side may take to hang up after the other has.
const LINGER: Duration = Duration::from_secs(300);

/// Delivers all that either side sent, however that side ends.
///
/// A server hangs up as soon as it has written a command's last output, while a slow caller is still reading and
/// pinging. So a failed write must not end the other direction. Nor may we close on a caller that still sends: the
/// reset would destroy what it has yet to receive.
pub async fn splice(caller: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) {
    let ((from_caller, to_caller), (from_server, to_server)) = (io::split(caller), io::split(server));
    let (mut up, mut down) =
        (std::pin::pin!(pump(from_caller, to_server)), std::pin::pin!(pump(from_server, to_caller)));
    let _ = tokio::select! {
        () = &mut up => timeout(LINGER, down).await,
        () = &mut down => timeout(LINGER, up).await,
    };
}

/// Ends when `from` has. An error is one of the usual ways for a side to end.
async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let copied = io::copy(&mut from, &mut to).await;
    // This also sends what TLS still holds.
    let _ = to.shutdown().await;
    if copied.is_err() {
        let _ = io::copy(&mut from, &mut io::sink()).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn a_slow_caller_that_pings_gets_the_last_byte_from_a_server_that_has_hung_up() {
        let ((mut caller, near), (mut server, far)) = (io::duplex(64), io::duplex(1 << 20));
        server.write_all(&[7; 100_000]).await.unwrap();
        drop(server);
        let read = async move {
            caller.write_all(b"ping").await.unwrap();
            let mut output = Vec::new();
            caller.read_to_end(&mut output).await.unwrap();
            output.len()
        };
        assert_eq!(tokio::join!(read, splice(near, far)).0, 100_000);
    }
}
