//! The kernel, the clock and the disk.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use coracle_agent::Machine;
use coracle_config::Layout;
use coracle_host::cgroup::{Cgroups, Version};
use coracle_host::kernel;
use coracle_pki::OffsetDateTime;

use super::Finding;

const SYNCS: usize = 100;
const SYNC_BUDGET: Duration = Duration::from_secs(5);
/// Beyond the first, writes are slow. Beyond the second, etcd misses heartbeats.
const SYNC_LIMITS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(250));

pub fn kernel() -> Finding {
    match kernel::release() {
        Some((major, minor)) if (major, minor) < (5, 4) => Finding::warning(
            "kernel",
            format!("Linux {major}.{minor} is older than Kubernetes supports"),
            "upgrade to 5.13 or later",
        ),
        Some((major, minor)) => Finding::ok("kernel", format!("Linux {major}.{minor}")),
        None => Finding::skipped("kernel", "its version cannot be read"),
    }
}

pub fn modules() -> Finding {
    let lists = Path::new("/lib/modules").join(kernel::load_sysctl("kernel/osrelease").unwrap_or_default());
    let Ok(loadable) = fs::read_to_string(lists.join("modules.dep")) else {
        return Finding::skipped("modules", "the kernel's modules are not listed here, as in a container");
    };
    let known = loadable + &fs::read_to_string(lists.join("modules.builtin")).unwrap_or_default();
    let needed = ["bridge", "br_netfilter", "nf_conntrack", "nf_nat", "overlay", "veth", "vxlan"];
    let has = |name: &&str| known.contains(&format!("/{name}.ko")) || Path::new("/sys/module").join(name).exists();
    match Vec::from_iter(needed.into_iter().filter(|name| !has(name))).join(", ") {
        missing if missing.is_empty() => Finding::ok("modules", needed.join(", ")),
        missing => Finding::warning(
            "modules",
            format!("the kernel lacks {missing}"),
            "install its extra modules (linux-modules-extra-raspi on Ubuntu for the Raspberry Pi), or a fuller kernel",
        ),
    }
}

pub fn cgroups() -> Finding {
    let found = match Cgroups::load() {
        Ok(found) => found,
        Err(error) => return Finding::of_error("cgroups", &error),
    };
    match (Machine::check_controllers(&found), found.version) {
        (Err(error), _) => Finding::of_error("cgroups", &error),
        (Ok(()), Version::V2) => Finding::ok("cgroups", "version 2, with every controller"),
        (Ok(()), Version::V1) => Finding::warning(
            "cgroups",
            "version 1, which Kubernetes is giving up",
            "add `systemd.unified_cgroup_hierarchy=1` to the kernel's command line, and reboot",
        ),
    }
}

pub fn clock() -> Finding {
    let (now, fix) = (OffsetDateTime::now_utc(), "turn NTP on, as with `timedatectl set-ntp true`");
    if !coracle_pki::is_plausible(now) {
        Finding::failure("clock", format!("it says {}, which is before this release", now.date()), fix)
    } else if kernel::clock_is_synchronised() {
        Finding::ok("clock", "it is synchronised")
    } else {
        Finding::warning(
            "clock",
            format!("nothing keeps it right; it says {} {} UTC", now.date(), now.time().truncate_to_second()),
            fix,
        )
    }
}

pub fn disk_space(layout: &Layout) -> Finding {
    let Some(free) = kernel::disk_free(layout.root()).map(|bytes| bytes >> 20) else {
        return Finding::skipped("disk space", "it cannot be read");
    };
    let (detail, fix) =
        (format!("{free} MiB free for {}", layout.root().display()), "free some, or move the data with --data-dir");
    match free {
        ..512 => Finding::failure("disk space", detail, fix),
        512..2048 => Finding::warning("disk space", detail, fix),
        2048.. => Finding::ok("disk space", detail),
    }
}

fn judge_syncs(mut times: Vec<Duration>) -> Finding {
    times.sort();
    let (middle, slow) = (times[times.len() / 2], times[times.len() * 95 / 100]);
    let detail = format!("a synced write takes {middle:.1?}, and one in twenty takes {slow:.1?}");
    let fix = "put the data dir on a faster disk, such as an SSD";
    match (slow > SYNC_LIMITS.0, slow > SYNC_LIMITS.1) {
        (_, true) => Finding::failure("disk latency", detail, fix),
        (true, false) => Finding::warning("disk latency", detail, fix),
        (false, false) => Finding::ok("disk latency", detail),
    }
}

/// It writes to a file that has no name.
pub fn disk_latency(layout: &Layout) -> Finding {
    let measure = || {
        let databases = layout.databases();
        let mut file = tempfile::tempfile_in(databases.ancestors().find(|dir| dir.is_dir())?).ok()?;
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || (times.len() < SYNCS && began.elapsed() < SYNC_BUDGET) {
            let start = Instant::now();
            file.write_all(&[1; 2048]).and_then(|()| file.sync_data()).ok()?;
            times.push(start.elapsed());
        }
        Some(times)
    };
    measure().map_or_else(
        || Finding::skipped("disk latency", "the data dir's disk cannot be written; run this as root"),
        judge_syncs,
    )
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    fn one_stall_is_forgiven_and_many_are_not() {
        let verdict = |slow: usize, millis| {
            judge_syncs((0..100).map(|n| Duration::from_millis(if n < slow { millis } else { 1 })).collect()).verdict
        };
        assert_eq!(
            [verdict(1, 900), verdict(10, 90), verdict(10, 900)],
            [Verdict::Ok, Verdict::Warning, Verdict::Failure]
        );
    }
}
