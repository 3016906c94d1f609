//! The Unix socket. Whoever can open it can read every secret of the cluster.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{self, Path, PathBuf};

use coracle_store::Store;
use futures::FutureExt;
use futures::future::ready;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio_util::sync::CancellationToken;

use crate::Monitor;
use crate::routes::Routes;
use crate::server::{self, Stream};
use crate::service::Service;

/// What fits in `sun_path`. Clients have the same limit, so there is no use in getting round it here.
const MAX_PATH_BYTES: usize = 107;
const BACKLOG: i32 = 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot put the datastore's socket at {path}: the path has {length} bytes and the limit is {MAX_PATH_BYTES}; \
         choose a shorter data directory"
    )]
    PathTooLong { path: PathBuf, length: usize },
    #[error(
        "cannot put the datastore's socket at {path:?}: etcd clients would misread the path; use UTF-8 without \
         control characters or any of , \" % ? #, and a file name of only letters, digits and . _ -"
    )]
    PathUnusable { path: PathBuf },
    #[error("another process is serving on {path}; stop it first")]
    InUse { path: PathBuf },
    #[error("cannot put the datastore's socket at {path}: something else is there; move it away")]
    NotASocket { path: PathBuf },
    #[error("cannot listen on {path}; check that its folder exists and is writable")]
    Listen { path: PathBuf, source: io::Error },
    #[error("cannot listen at {address}: {cause}; write HOST:PORT, with a free port on an address of this machine")]
    Port { address: String, cause: io::Error },
    #[error("cannot use {path} for TLS: {problem}; give PEM files, and a key that fits its certificate")]
    Tls { path: PathBuf, problem: String },
}

/// A listening socket that only its owner can open. Its file is removed when it is dropped or has finished serving.
#[derive(Debug)]
pub struct UnixEndpoint {
    // The file goes first: once the listener is closed, the path may be a successor's.
    file: SocketFile,
    listener: UnixListener,
}

impl UnixEndpoint {
    /// Listens at `path`, replacing a socket on which nobody listens. Clients that connect now wait for `serve`.
    pub fn bind(path: &Path) -> Result<Self, Error> {
        let path = path::absolute(path).map_err(|source| Error::Listen { path: path.to_owned(), source })?;
        check_path(&path)?;
        let failed = |source| Error::Listen { path: path.clone(), source };
        match probe(&path).map_err(failed)? {
            Occupant::Nothing => {}
            Occupant::StaleSocket => fs::remove_file(&path).map_err(failed)?,
            Occupant::LiveSocket => return Err(Error::InUse { path }),
            Occupant::Other => return Err(Error::NotASocket { path }),
        }
        let listener = listen(&path).map_err(failed)?;
        Ok(Self { listener, file: SocketFile { path } })
    }

    /// The address for `--etcd-servers`.
    pub fn url(&self) -> String {
        format!("unix://{}", self.file.path.display())
    }

    /// Serves `store` until `stop`. Open streams then end with `server stopped`, and other calls get a second to finish.
    pub async fn serve(self, store: Store, stop: CancellationToken) -> Result<(), Error> {
        self.serve_monitored(Monitor::new(store), stop).await
    }

    /// Like [`serve`](Self::serve), with timings that another port can show.
    pub async fn serve_monitored(self, monitor: Monitor, stop: CancellationToken) -> Result<(), Error> {
        let service = Service::new(monitor.store.clone(), self.url(), stop.clone());
        let Self { listener, file } = self;
        let listener = tokio::net::UnixListener::from_std(listener)
            .map_err(|source| Error::Listen { path: file.path.clone(), source })?;
        let accept = || async {
            let stream = Stream::Left(listener.accept().await?.0);
            Ok(ready(Ok(stream)).boxed())
        };
        server::run(accept, Routes::new(Some(service), monitor), stop).await;
        drop(file);
        Ok(())
    }
}

/// The path travels in a comma-separated flag and is then parsed as a URL. etcd's Go client sends the file name as
/// the `:authority` of each request, which must be a valid host name.
fn check_path(path: &Path) -> Result<(), Error> {
    let length = path.as_os_str().len();
    if length > MAX_PATH_BYTES {
        return Err(Error::PathTooLong { path: path.to_owned(), length });
    }
    let usable = path.to_str().is_some_and(|text| {
        let name = text.rsplit('/').next().unwrap_or_default();
        !text.contains(|c: char| c.is_control() || ",\"%?#".contains(c))
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    });
    if usable { Ok(()) } else { Err(Error::PathUnusable { path: path.to_owned() }) }
}

enum Occupant {
    Nothing,
    StaleSocket,
    LiveSocket,
    Other,
}

fn probe(path: &Path) -> io::Result<Occupant> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Occupant::Nothing),
        Err(error) => return Err(error),
        Ok(metadata) if !metadata.file_type().is_socket() => return Ok(Occupant::Other),
        Ok(_) => {}
    }
    match nonblocking_socket()?.connect(&SockAddr::unix(path)?) {
        Ok(()) => Ok(Occupant::LiveSocket),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Occupant::LiveSocket),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(Occupant::StaleSocket),
        Err(error) => Err(error),
    }
}

fn nonblocking_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    // Linux creates the file with the mode of the unbound socket, so it is never open to others, whatever the umask.
    let unbound = File::from(OwnedFd::from(nonblocking_socket()?));
    unbound.set_permissions(Permissions::from_mode(0o600))?;
    let socket = Socket::from(OwnedFd::from(unbound));
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

#[derive(Debug)]
struct SocketFile {
    path: PathBuf,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // One that is left behind is replaced by the next `bind`.
        let _ = fs::remove_file(&self.path);
    }
}
