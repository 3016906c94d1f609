//! Processes that are not our children: finding, awaiting and signalling them without mistaking a reused pid.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, PidfdFlags, kill_process, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

/// How long a process may take to go after SIGKILL. Only one that is stuck in the kernel takes longer.
const KILL_DEADLINE: Duration = Duration::from_secs(30);
/// How often an exit is looked for on kernels before 5.3, which cannot announce it.
const EXIT_POLL: Duration = Duration::from_millis(250);

/// One process, for all time: the pid alone can be reused, but not with the same start time in the same boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    started: u64,
    boot: String,
}

#[derive(Debug, thiserror::Error)]
#[error("process {pid} survives SIGKILL, so it is stuck in the kernel; check the disk, or reboot")]
pub struct Unkillable {
    pid: u32,
}

#[derive(Debug, PartialEq)]
struct Stat {
    parent: u32,
    started: u64,
    ended: bool,
}

fn parse_stat(text: &str) -> Option<Stat> {
    // The name, in parentheses, may itself hold spaces and parentheses.
    let fields: Vec<&str> = text.rsplit_once(')')?.1.split_whitespace().collect();
    // A leader shows as a zombie while its other threads still hold the process's sockets and locks.
    let ended = matches!(*fields.first()?, "Z" | "X") && matches!(*fields.get(17)?, "0" | "1");
    Some(Stat { parent: fields.get(1)?.parse().ok()?, started: fields.get(19)?.parse().ok()?, ended })
}

fn load_stat(pid: u32) -> Option<Stat> {
    parse_stat(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?)).filter(|stat| !stat.ended)
}

/// Collects the ended children of the program that this process ran before. Call it before starting any.
pub fn reap_children() {
    while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
}

impl Process {
    /// The living process with this pid.
    pub fn find(pid: u32) -> Option<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        Some(Self { pid, started: load_stat(pid)?.started, boot })
    }

    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    pub fn is_alive(&self) -> bool {
        Self::find(self.pid).as_ref() == Some(self)
    }

    pub fn parent_pid(&self) -> Option<u32> {
        load_stat(self.pid).map(|stat| stat.parent)
    }

    pub fn executable(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/exe", self.pid)).ok()
    }

    pub fn command_line(&self) -> Vec<String> {
        let raw = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&raw).split_terminator('\0').map(str::to_owned).collect()
    }

    pub fn shares_our_network(&self) -> bool {
        let theirs = fs::read_link(format!("/proc/{}/ns/net", self.pid)).ok();
        theirs.is_some() && theirs == fs::read_link("/proc/self/ns/net").ok()
    }

    fn kernel_pid(&self) -> Option<Pid> {
        Pid::from_raw(self.pid.try_into().ok()?)
    }

    fn open(&self) -> io::Result<OwnedFd> {
        Ok(pidfd_open(self.kernel_pid().ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?)
    }

    /// Sends a signal, unless the process has ended.
    pub fn signal(&self, signal: Signal) {
        // Open before checking: the descriptor then cannot name a successor with the same pid.
        let handle = self.open();
        if let Some(pid) = self.kernel_pid().filter(|_| self.is_alive()) {
            // It can still end first, which is as good.
            let _ = match handle {
                Ok(handle) => pidfd_send_signal(handle, signal),
                Err(_) => kill_process(pid, signal),
            };
        }
    }

    /// Waits, without a bound, for the process to end.
    pub async fn exited(&self) {
        if let Ok(handle) = self.open().and_then(crate::watch::register)
            && self.is_alive()
            && handle.readable().await.is_ok()
        {
            return;
        }
        while self.is_alive() {
            sleep(EXIT_POLL).await;
        }
    }

    /// Sends SIGTERM, and SIGKILL once `grace` has passed.
    pub async fn stop(&self, grace: Duration) -> Result<(), Unkillable> {
        self.signal(Signal::TERM);
        if timeout(grace, self.exited()).await.is_ok() {
            return Ok(());
        }
        self.signal(Signal::KILL);
        timeout(KILL_DEADLINE, self.exited()).await.map_err(|_| Unkillable { pid: self.pid })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_parentheses_does_not_shift_the_fields() {
        let text = "7 (a) b (c)) S 3 7 7 0 -1 0 0 0 0 0 1 2 0 0 20 0 4 0 991 0";
        assert_eq!(parse_stat(text), Some(Stat { parent: 3, started: 991, ended: false }));
    }

    #[test]
    fn a_zombie_has_ended_only_once_its_threads_have() {
        let stat = |threads| format!("7 (a) Z 3 7 7 0 -1 0 0 0 0 0 1 2 0 0 20 0 {threads} 0 991 0");
        assert!(!parse_stat(&stat(4)).unwrap().ended);
        assert!(parse_stat(&stat(1)).unwrap().ended);
    }

    #[tokio::test]
    async fn a_record_of_an_earlier_process_never_touches_its_successor() {
        let child = tokio::process::Command::new("sleep").arg("600").kill_on_drop(true).spawn().unwrap();
        let process = Process::find(child.id().unwrap()).unwrap();
        let earlier = Process { started: process.started - 1, ..process.clone() };
        earlier.stop(Duration::ZERO).await.unwrap();
        assert!(process.is_alive());
        process.stop(Duration::from_secs(60)).await.unwrap();
        assert!(!process.is_alive());
    }
}
