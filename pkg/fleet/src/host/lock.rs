//! Keeps two runs from one host. The kernel gives the lock up when its holder ends.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

use tokio::time::{Instant, sleep};

const PATH: &str = "/run/coracle-up.lock";
/// For the session of a run that was killed to notice.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Lock {
    _held: File,
}

impl Lock {
    /// The inner error names the holder.
    pub async fn take(holder: &str) -> io::Result<Result<Self, String>> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            let mut file = File::options().append(true).create(true).mode(0o600).open(PATH)?;
            match file.try_lock() {
                // The last holder may have removed the file that we opened.
                Ok(()) if fs::metadata(PATH).ok().map(|named| named.ino()) == Some(file.metadata()?.ino()) => {
                    file.set_len(0)?;
                    file.write_all(holder.as_bytes())?;
                    return Ok(Ok(Self { _held: file }));
                }
                Ok(()) | Err(TryLockError::WouldBlock) => sleep(PATIENCE / 100).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(Err(fs::read_to_string(PATH).unwrap_or_default()))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(PATH);
    }
}
