//! What a host's processes use. It is all read from outside, so that measuring runs nothing in the host.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_tests::Host;

/// The CPU time of every process that has run in the host.
pub fn cpu_time(host: &Host) -> Result<Duration> {
    match fs::read_to_string(host.path("/sys/fs/cgroup/cpuacct/cpuacct.usage")) {
        Ok(nanoseconds) => Ok(Duration::from_nanos(nanoseconds.trim().parse()?)),
        Err(_) => Ok(Duration::from_micros(read_number(&host.path("/sys/fs/cgroup/cpu.stat"), "usage_usec")?)),
    }
}

/// The bytes that the host's processes have sent towards a disk. The kernel adds an ended child's to its parent's.
pub fn bytes_written(host: &Host) -> Result<u64> {
    Ok(each_process(host, |process| read_number(&process.join("io"), "write_bytes:"))?.iter().sum())
}

pub struct Memory {
    pub program: String,
    pub proportional_kib: u64,
    pub anonymous_kib: u64,
}

/// For every process but PID 1, which is the harness's. The largest comes first.
pub fn memory(host: &Host) -> Result<Vec<Memory>> {
    let read = |process: &Path| {
        let rollup = process.join("smaps_rollup");
        let memory = Memory {
            program: fs::read_to_string(process.join("comm"))?.trim().to_owned(),
            proportional_kib: read_number(&rollup, "Pss:")?,
            anonymous_kib: read_number(&rollup, "Anonymous:")?,
        };
        Ok((!process.ends_with("1")).then_some(memory))
    };
    let mut all: Vec<Memory> = each_process(host, read)?.into_iter().flatten().collect();
    all.sort_by_key(|memory| std::cmp::Reverse(memory.proportional_kib));
    Ok(all)
}

/// Skips a process only if it has ended meanwhile.
fn each_process<T>(host: &Host, read: impl Fn(&Path) -> Result<T>) -> Result<Vec<T>> {
    let is_process =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().parse::<u32>().is_ok());
    let has_ended = |process: &Path| fs::read_link(process.join("exe")).is_err_and(|e| e.kind() == ErrorKind::NotFound);
    let processes = fs::read_dir(host.path("/proc"))?.flatten().map(|entry| entry.path()).filter(is_process);
    processes.filter_map(|process| Some(read(&process)).filter(|value| value.is_ok() || !has_ended(&process))).collect()
}

fn read_number(file: &Path, label: &str) -> Result<u64> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    find_number(&text, label).with_context(|| format!("{} has no {label}", file.display()))
}

fn find_number(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_not_confused_with_a_longer_one() {
        let text = "Pss_Anon:  5 kB\nSwapPss:  6 kB\nPss:  7 kB\ncancelled_write_bytes: 8\n";
        assert_eq!((find_number(text, "Pss:"), find_number(text, "write_bytes:")), (Some(7), None));
    }
}
