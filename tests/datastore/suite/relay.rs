//! A relay to a database, which breaks connections in the middle of commits.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::programs::own_address;

/// Values that hold this mark the packets of a commit.
pub const MARK: &str = "value-";

#[derive(Default)]
pub struct Damage {
    /// One commit in so many is broken. Zero is none.
    pub one_in: AtomicU64,
    pub done: AtomicU64,
}

pub struct Relay {
    pub address: SocketAddr,
    pub damage: Arc<Damage>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(database: SocketAddr) -> Self {
        let (address, damage) = (own_address(15433), Arc::<Damage>::default());
        let (listener, shared) = (TcpListener::bind(address).await.unwrap(), Arc::clone(&damage));
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, database, Arc::clone(&shared)));
            }
        });
        Self { address, damage, _task: AbortOnDropHandle::new(task) }
    }
}

async fn relay(mut client: TcpStream, database: SocketAddr, damage: Arc<Damage>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(database).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            count = server.read(&mut down) => match count? {
                0 => return Ok(()),
                count => client.write_all(&down[..count]).await?,
            },
            count = client.read(&mut up) => {
                let packet = &up[..count?];
                let holds = |word: &str| packet.windows(word.len()).any(|window| window == word.as_bytes());
                let one_in = damage.one_in.load(Ordering::Relaxed);
                if packet.is_empty() {
                    return Ok(());
                }
                if one_in > 0 && (holds(MARK) || holds("COMMIT")) && fastrand::u64(..one_in) == 0 {
                    damage.done.fetch_add(1, Ordering::Relaxed);
                    drop(client);
                    // The statement is lost, or only its answer is, or it arrives after its sender has given up.
                    let Some(delay) = [None, Some(0), Some(15), Some(100)][fastrand::usize(..4)] else { return Ok(()) };
                    tokio::time::sleep(Duration::from_millis(delay)).await;
                    server.write_all(packet).await?;
                    return server.read(&mut down).await.map(drop);
                }
                server.write_all(packet).await?;
            }
        }
    }
}
